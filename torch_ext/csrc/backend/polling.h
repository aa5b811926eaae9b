// Waits for something that can only be asked about.
#pragma once

#include <algorithm>
#include <thread>

#include "anynpu/error.h"
#include "backend/process.h"

namespace anynpu::torch_ext {

// Returns false at the deadline, and throws ANYNPU_INTERRUPTED on Ctrl-C. The pauses grow with the
// wait, so they lengthen it by a fraction and a long wait is nearly free.
template <typename Reached>
bool poll_until(Clock::time_point deadline, const Reached& reached) {
  const auto start = Clock::now();
  while (!reached()) {
    const auto now = Clock::now();
    if (now >= deadline) return false;
    if (now - start > kPollInterval && interrupted()) {
      fail(ANYNPU_INTERRUPTED, "a wait was interrupted");
    }
    std::this_thread::sleep_for(std::clamp<Clock::duration>(
        (now - start) / 8, std::chrono::microseconds(20), kPollInterval));
  }
  return true;
}

}  // namespace anynpu::torch_ext
