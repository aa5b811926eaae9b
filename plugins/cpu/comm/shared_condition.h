// Lets threads of any process sleep until a condition in shared memory may have changed.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <ctime>

namespace anynpu::cpu {

// The condition must be written and read with sequential consistency: then either the sleeper
// sees the change or the notifier sees the sleeper. Zeroed memory is a valid object.
class SharedCondition {
 public:
  // Makes no system call unless somebody sleeps.
  void notify_all() {
    uint32_t word = word_.load();
    // Adding 1 clears the mark. If another thread got there first, it wakes everyone.
    if ((word & kSleepers) != 0 && word_.compare_exchange_strong(word, word + 1)) {
      syscall(SYS_futex, &word_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
    }
  }

  // May return early.
  template <typename Ready>
  void sleep_unless(const Ready& ready, std::chrono::nanoseconds at_most) {
    const uint32_t word = word_.fetch_or(kSleepers) | kSleepers;
    if (ready() || at_most.count() <= 0) return;
    const timespec timeout{.tv_sec = at_most.count() / std::nano::den,
                           .tv_nsec = at_most.count() % std::nano::den};
    syscall(SYS_futex, &word_, FUTEX_WAIT, word, &timeout, nullptr, 0);
  }

 private:
  static constexpr uint32_t kSleepers = 1;
  std::atomic<uint32_t> word_;
};

}  // namespace anynpu::cpu
