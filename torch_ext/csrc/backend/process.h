// What happens to the process around a wait: signals and forks.
#pragma once

#include <algorithm>
#include <chrono>
#include <exception>
#include <thread>

namespace anynpu::torch_ext {

using Clock = std::chrono::steady_clock;

inline constexpr Clock::time_point kNever = Clock::time_point::max();
// How often a long wait looks for signals.
inline constexpr std::chrono::milliseconds kPollInterval{100};

// Users write "for ever" as timeouts that would overflow the clock.
inline std::chrono::milliseconds bounded(std::chrono::milliseconds timeout) {
  return std::min<std::chrono::milliseconds>(timeout, std::chrono::years(10));
}

// `run_handlers` runs the signal handlers that are due on this thread, and returns what they threw.
void set_signal_runner(std::exception_ptr (*run_handlers)());

// Whether a handler has thrown on this thread. Its exception waits for rethrow_interrupt().
bool interrupted();
void rethrow_interrupt();
[[noreturn]] void fail_interrupted();

// For what can only be asked about. Returns false at the deadline, and throws ANYNPU_INTERRUPTED on
// Ctrl-C. The pauses grow with the wait, so they lengthen it by a fraction and a long wait is
// nearly free.
template <typename Reached>
bool poll_until(Clock::time_point deadline, const Reached& reached) {
  const auto start = Clock::now();
  while (!reached()) {
    const auto now = Clock::now();
    if (now >= deadline) return false;
    if (now - start > kPollInterval && interrupted()) fail_interrupted();
    std::this_thread::sleep_for(std::clamp<Clock::duration>(
        (now - start) / 8, std::chrono::microseconds(20), kPollInterval));
  }
  return true;
}

// Remembers the process that made an object. A forked child has none of its threads, may find its
// locks taken, and must not speak to peers in its name.
class Origin {
 public:
  Origin();

  [[nodiscard]] bool is_forked() const;
  void check() const;

 private:
  int forks_;
};

}  // namespace anynpu::torch_ext
