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

#include "anynpu/error.h"
#include "anynpu/process.h"
#include "plugins/cpu/comm/segment.h"

namespace anynpu::cpu {

void write_text(SharedText& to, std::string_view text);

// Thread-safe.
class Peers {
 public:
  // Takes this rank's place in the segment.
  Peers(std::shared_ptr<Segment> segment, int rank, std::vector<int32_t> labels);
  ~Peers();
  Peers(const Peers&) = delete;
  Peers& operator=(const Peers&) = delete;

  // Called once all ranks have taken theirs.
  void count_cpus();
  // Tells the peers that nothing more comes from this rank. Only the first call counts.
  void announce(Presence presence) const;
  // Announces kLeft, and fails this rank's own work.
  void leave();
  void leave_at_exit() const { announce(Presence::kLeft); }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return segment_->ranks(); }
  [[nodiscard]] const Segment& segment() const { return *segment_; }
  [[nodiscard]] Member& member(int rank) const { return segment_->member(rank); }
  [[nodiscard]] Member& self() const { return member(rank_); }
  [[nodiscard]] int32_t label(int rank) const { return labels_.at(rank); }
  // As "rank 3" or "ranks 3, 5".
  [[nodiscard]] std::string name(std::span<const int> ranks) const;
  [[nodiscard]] std::string name(int rank) const { return name({&rank, 1}); }

  // Whether this is a forked child's copy, which must leave the shared memory alone.
  [[nodiscard]] bool inherited() const { return origin_.is_forked(); }
  [[nodiscard]] bool broken() const { return broken_.load(); }
  [[nodiscard]] Error failure() const { return *failure_; }  // once broken()
  // Throws what broke the communicator, if anything did.
  void check() const;
  // Breaks the communicator, unless it is broken already, and returns what broke it. Peers repeat
  // the text, so it names ranks rather than saying "this rank".
  Error break_with(const Error& error);
  [[nodiscard]] Error timeout(int64_t milliseconds, std::string_view awaited) const;
  [[nodiscard]] Error interruption() const;

  // Why a peer is gone, if it is. Only `probe`, a system call, finds one that was killed.
  [[nodiscard]] std::optional<Error> departure(int rank, bool probe) const;
  [[nodiscard]] anynpu_peer_state state_of(int rank) const;
  [[nodiscard]] bool has_left(int rank) const { return member(rank).presence == Presence::kLeft; }

  void notify_mailbox(int rank) const;

  // The short part of a wait, before sleeping. `rank` is the awaited one, or negative if unknown.
  template <typename Ready>
  bool spin(int rank, const Ready& ready) const {
    const int cpu = note_cpu();
    // Sleeping lets the kernel move one of two ranks off a core that they need not share.
    if (!crowded_ && rank >= 0 && rank != rank_ &&
        member(rank).cpu.load(std::memory_order_relaxed) == cpu) {
      return ready();
    }
    const auto end = Clock::now() + (crowded_ ? kYieldTime : kSpinTime);
    do {
      for (int turn = 0; turn < 8; ++turn) {
        crowded_ ? static_cast<void>(sched_yield()) : relax();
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

  std::shared_ptr<Segment> segment_;
  int rank_;
  std::vector<int32_t> labels_;
  Origin origin_;
  bool crowded_ = false;  // the ranks outnumber their cores
  std::mutex failure_mutex_;
  std::optional<Error> failure_;  // set once, before broken_
  std::atomic<bool> broken_ = false;
};

}  // namespace anynpu::cpu
