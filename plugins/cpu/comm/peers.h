// One rank's view of its communicator: who is there, what has failed, and how to wait for others.
#pragma once

#include <sched.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "anynpu/peer_errors.h"
#include "anynpu/process.h"
#include "plugins/cpu/comm/segment.h"

namespace anynpu::cpu {

// Thread-safe.
class Peers {
 public:
  // Takes this rank's place in the segment.
  Peers(std::shared_ptr<SharedSegment> segment, Place place);
  ~Peers();
  Peers(const Peers&) = delete;
  Peers& operator=(const Peers&) = delete;

  // Called once all ranks have taken their places.
  void count_cpus();
  // Tells the peers that nothing more comes from this rank. Only the first call counts.
  void announce(Presence presence) const;
  // Announces kLeft, and fails this rank's own work.
  void leave();
  void leave_at_exit() const { announce(Presence::kLeft); }

  [[nodiscard]] const Place& place() const { return place_; }
  [[nodiscard]] int rank() const { return place_.rank; }
  [[nodiscard]] int size() const { return segment_->ranks(); }
  [[nodiscard]] const SharedSegment& segment() const { return *segment_; }
  [[nodiscard]] Member& member(int rank) const { return segment_->member(rank); }
  [[nodiscard]] Member& self() const { return member(rank()); }
  // As "rank 3".
  [[nodiscard]] std::string own_name() const { return name_rank(rank(), place_); }

  // Whether this is a forked child's copy, which must leave the shared memory alone.
  [[nodiscard]] bool inherited() const { return origin_.is_forked(); }
  [[nodiscard]] bool broken() const { return broken_.load(); }
  [[nodiscard]] Error failure() const { return *failure_; }  // once broken()
  // Throws what broke the communicator, if anything did.
  void check() const;
  // Breaks the communicator, unless it is broken already, and returns what broke it. Peers repeat
  // the text, so it names ranks rather than saying "this rank".
  Error break_with(const Error& error);
  [[nodiscard]] Error interruption() const;

  // Why a peer is gone, if it is. Only `probe`, a system call, finds one that was killed.
  [[nodiscard]] std::optional<Error> departure(int rank, bool probe) const;
  [[nodiscard]] anynpu_peer_state state_of(int rank) const;
  [[nodiscard]] bool has_left(int rank) const { return member(rank).presence == Presence::kLeft; }

  // Makes the threads that move that rank's messages look again.
  void wake_message_driver(int rank) const;

  // The short part of a wait, before sleeping. `rank` is the awaited one, or negative if unknown.
  template <typename Ready>
  bool spin(int rank, const Ready& ready) const {
    const int cpu = note_cpu();
    // Sleeping lets the kernel move one of two ranks off a core that they need not share.
    if (!shares_cores_ && rank >= 0 && rank != place_.rank &&
        member(rank).cpu.load(std::memory_order_relaxed) == cpu) {
      return ready();
    }
    const auto end = Clock::now() + (shares_cores_ ? kYieldTime : kSpinTime);
    do {
      for (int turn = 0; turn < 8; ++turn) {
        shares_cores_ ? static_cast<void>(sched_yield()) : relax();
        if (ready()) return true;
      }
    } while (Clock::now() < end);
    return false;
  }
  int note_cpu() const;

 private:
  static constexpr std::chrono::microseconds kSpinTime{100};
  // Short, because a yield may not reach a rank in another session, as torchrun's ranks are.
  static constexpr std::chrono::microseconds kYieldTime{10};

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }

  std::shared_ptr<SharedSegment> segment_;
  Place place_;
  Origin origin_;
  bool shares_cores_ = false;  // the ranks outnumber their cores
  std::mutex failure_mutex_;
  std::optional<Error> failure_;  // set once, before broken_
  std::atomic<bool> broken_ = false;
};

}  // namespace anynpu::cpu
