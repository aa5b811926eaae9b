#include "tracker/lost_memory.h"

namespace anynpu {

void LostMemory::add(AddressRange range, const Cause& cause) {
  if (range.begin == range.end) return;
  remove(range);
  by_end_[range.end] = {range.begin, cause};
}

void LostMemory::remove(AddressRange range) {
  if (range.begin == range.end) return;
  auto next = by_end_.upper_bound(range.begin);
  while (next != by_end_.end() && next->second.begin < range.end) {
    auto& [end, loss] = *next;
    if (loss.begin < range.begin) by_end_[range.begin] = loss;
    if (end > range.end) {
      loss.begin = range.end;
      return;
    }
    next = by_end_.erase(next);
  }
}

LostMemory::Cause LostMemory::find(AddressRange range) const {
  const auto next = by_end_.upper_bound(range.begin);
  const bool overlaps =
      range.begin != range.end && next != by_end_.end() && next->second.begin < range.end;
  return overlaps ? next->second.cause : nullptr;
}

}  // namespace anynpu
