// Waits that Ctrl-C and other signals can end.
#pragma once

#include <algorithm>
#include <chrono>
#include <exception>

#include "anynpu/process.h"

namespace anynpu::torch_ext {

using Clock = RunningClock;

inline constexpr Clock::time_point kNever = Clock::time_point::max();

inline std::chrono::milliseconds bounded(std::chrono::milliseconds timeout) {
  return std::min(timeout, kLongestTimeout);
}

// `run_handlers` runs the signal handlers that are due on this thread, and returns what they threw.
void set_signal_runner(std::exception_ptr (*run_handlers)());

// Whether a handler has thrown on this thread. Its exception waits for rethrow_interrupt().
bool interrupted();
void rethrow_interrupt();
[[noreturn]] void fail_interrupted();

// Waits for a condition that nothing signals. Returns false at the deadline, and throws
// ANYNPU_INTERRUPTED on Ctrl-C.
template <typename Reached>
bool poll_until(Clock::time_point deadline, const Reached& reached) {
  for (const Backoff backoff(kPollInterval); !reached(); backoff.pause()) {
    if (Clock::now() >= deadline) return false;
    if (backoff.elapsed() > kPollInterval && interrupted()) fail_interrupted();
  }
  return true;
}

}  // namespace anynpu::torch_ext
