// What happens to the process around a wait: signals and forks.
#pragma once

#include <chrono>
#include <exception>

namespace anynpu::torch_ext {

using Clock = std::chrono::steady_clock;

inline constexpr Clock::time_point kNever = Clock::time_point::max();
// How often a long wait looks for signals.
inline constexpr std::chrono::milliseconds kPollInterval{100};

// `run_handlers` runs the signal handlers that are due on this thread, and returns what they threw.
void set_signal_runner(std::exception_ptr (*run_handlers)());

// Whether a handler has thrown on this thread. Its exception waits for rethrow_interrupt().
bool interrupted();
void rethrow_interrupt();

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
