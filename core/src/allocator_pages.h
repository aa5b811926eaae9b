// Tracks which pages of host-addressable segments are in RAM, so that holes can be given back.
#pragma once

#include <cstddef>
#include <cstdint>
#include <set>

#include "anynpu/types.h"

namespace anynpu {

class ResidentPages {
 public:
  // Giving back less would break a huge page up.
  static constexpr size_t kPageSize = kHugePage;

  void touch(const void* data, size_t size);
  // Gives the system pages that lie wholly in the range, from its end, until at most `keep` bytes
  // are resident. Their contents are lost.
  void discard(const void* data, size_t size, size_t keep);
  // Lets the system take the whole pages in the range if it runs short, until they are written.
  static void offer(const void* data, size_t size);
  // For a segment that is no longer ours.
  void forget(const void* data, size_t size);

  [[nodiscard]] size_t bytes() const { return pages_.size() * kPageSize; }

 private:
  std::set<uintptr_t> pages_;  // by number
};

}  // namespace anynpu
