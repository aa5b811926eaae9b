#include "tracker/timeline.h"

#include <algorithm>

namespace anynpu {
namespace {

bool has_succeeded(const Dependencies::Item& item) {
  return item.count <= item.timeline->succeeded;
}
bool has_failed(const Dependencies::Item& item) {
  return item.timeline->failure && !has_succeeded(item);
}

}  // namespace

bool Dependencies::add(const Dependencies& other) {
  bool grew = false;
  for (const Item& item : other.items) {
    if (has_succeeded(item)) continue;
    const auto own = std::ranges::find(items, item.timeline, &Item::timeline);
    if (own != items.end() && own->count >= item.count) continue;
    (own == items.end() ? items.emplace_back() : *own) = item;
    grew = true;
  }
  return grew;
}

void Dependencies::drop_succeeded() { std::erase_if(items, has_succeeded); }
void Dependencies::drop_failed() { std::erase_if(items, has_failed); }
bool Dependencies::have_succeeded() const { return std::ranges::all_of(items, has_succeeded); }

Timeline* Dependencies::failed() const {
  const auto found = std::ranges::find_if(items, has_failed);
  return found == items.end() ? nullptr : found->timeline.get();
}

}  // namespace anynpu
