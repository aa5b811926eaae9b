// What happens to the process around a group: long waits, forks and exit. Header-only.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <mutex>
#include <thread>

#include "anynpu/error.h"

namespace anynpu {

// How often a long wait looks for Ctrl-C, dead peers and its deadline.
inline constexpr std::chrono::milliseconds kPollInterval{100};
// Users write "for ever" as timeouts that would overflow a deadline.
inline constexpr std::chrono::milliseconds kLongestTimeout = std::chrono::years(10);

// The clock of deadlines. It leaves out time in which the process was stopped, as a scheduler may
// stop a whole job: a long gap between two readings counts as a short one. So whoever waits for a
// deadline must look at this clock every kPollInterval.
struct RunningClock {
  using duration = std::chrono::steady_clock::duration;
  using rep = duration::rep;
  using period = duration::period;
  using time_point = std::chrono::time_point<RunningClock>;
  static constexpr bool is_steady = false;

  static time_point now() {
    // In units of kPollInterval, and one value, so that threads that wake together skip a gap once.
    struct alignas(8) Ticks {
      uint32_t latest;
      uint32_t skipped;
    };
    constexpr uint32_t kLongestGap = 3;
    static constinit std::atomic<Ticks> shared{};
    for (Ticks seen = shared.load();;) {
      const duration steady = std::chrono::steady_clock::now().time_since_epoch();
      const auto tick = static_cast<uint32_t>(steady / kPollInterval);
      const uint32_t gap = tick - seen.latest;
      const Ticks next{tick, seen.skipped + std::max(gap, kLongestGap) - kLongestGap};
      if (gap == 0 || shared.compare_exchange_strong(seen, next)) {
        return time_point(steady - (next.skipped * kPollInterval));
      }
    }
  }
};

inline RunningClock::time_point deadline_after(int64_t milliseconds) {
  return RunningClock::now() + std::min(std::chrono::milliseconds(milliseconds), kLongestTimeout);
}

// The pauses of a loop that polls. They grow with the wait, so they lengthen it by a fraction and a
// long wait is nearly free.
class Backoff {
 public:
  explicit Backoff(RunningClock::duration longest = std::chrono::milliseconds(1))
      : longest_(longest) {}

  [[nodiscard]] RunningClock::duration elapsed() const { return RunningClock::now() - start_; }
  [[nodiscard]] RunningClock::duration next() const {
    return std::clamp<RunningClock::duration>(elapsed() / 16, std::chrono::microseconds(10),
                                              longest_);
  }
  void pause() const { std::this_thread::sleep_for(next()); }

 private:
  RunningClock::time_point start_ = RunningClock::now();
  RunningClock::duration longest_;
};

// Remembers the process that made an object. A forked child has none of its threads, may find its
// locks taken, and must not speak to peers in its name.
class Origin {
 public:
  [[nodiscard]] bool is_forked() const {
    return forks_->load(std::memory_order_relaxed) != forks_then_;
  }
  void check() const {
    if (is_forked()) {
      fail(ANYNPU_ABORTED, "a forked child cannot use a process group that its parent made");
    }
  }

 private:
  static const std::atomic<unsigned>& fork_count() {
    static std::atomic<unsigned> forks = 0;
    [[maybe_unused]] static const int counting = pthread_atfork(nullptr, nullptr, [] { ++forks; });
    return forks;
  }

  // A pointer, because each library may have a count of its own.
  const std::atomic<unsigned>* forks_ = &fork_count();
  unsigned forks_then_ = *forks_;
};

// Makes a successful exit count as leaving in good order, by calling leave_at_exit() on each
// member. It frees nothing, because other threads may still be running.
template <typename Member>
class ExitList {
 public:
  static void add(Member* member) {
    const std::lock_guard lock(list().mutex_);
    list().members_[member] = Origin();
  }
  static void remove(Member* member) {
    const std::lock_guard lock(list().mutex_);
    list().members_.erase(member);
  }

 private:
  static ExitList& list() {
    static auto* const only = new ExitList;
    return *only;
  }
  ExitList() {
    on_exit([](int code, void* self) { static_cast<ExitList*>(self)->exit(code); }, this);
  }
  void exit(int code) {
    // A forked child may have inherited the mutex locked.
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (code != 0 || !lock) return;
    for (const auto& [member, origin] : members_) {
      if (!origin.is_forked()) member->leave_at_exit();
    }
  }

  std::mutex mutex_;
  std::map<Member*, Origin> members_;
};

}  // namespace anynpu
