// Compares the ranks' calls on the host, in the background, while their device work is queued.
#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "group/device/communicator.h"

namespace anynpu::group {

// A call is confirmed once all ranks have asked for the same, and on each of them the other groups'
// work that came before it has succeeded: if that fails, a device may run the call on wrong data.
// Only then does the tracker let anyone read its result. A disagreement breaks the group.
//
// One caller at a time. The host engine's collectives are this class's while a call is unconfirmed.
class CallComparer {
 public:
  struct Submission {
    Signature signature;
    std::vector<int64_t> lengths;  // as lengths_of(), to show where they differ
    uint64_t vote = 0;             // for is_unanimous(); 0 is "no"
    Dependencies prerequisites;
  };

  CallComparer(const Plugin& plugin, int device, std::shared_ptr<GroupHealth> health,
               std::shared_ptr<Timeline> timeline);
  CallComparer(const CallComparer&) = delete;
  CallComparer& operator=(const CallComparer&) = delete;
  ~CallComparer();

  // Returns the call's number, from 1. An offer matches any call, and leaves that of a rank which
  // made none for the next comparison.
  uint64_t submit(Submission call);

  // These wait for the latest call. They have no deadline: its work on the device has.
  bool is_unanimous(const Context& context);
  void wait_for_confirmation(const Context& context);

 private:
  // Summed over the ranks.
  struct Slot {
    uint64_t present;
    uint64_t offers;
    uint64_t hash;
    uint64_t vote;
    uint64_t ready;  // for the call that is this far behind the first unconfirmed one
  };
  static constexpr size_t kSlots = 32;
  using Slots = std::array<Slot, kSlots>;
  using Lock = std::unique_lock<std::mutex>;

  template <typename Reached>
  void wait(Lock& lock, const Context& context, const Reached& reached);
  void work();
  // These need the lock.
  void note_ready_calls();
  [[nodiscard]] Slots own_slots() const;
  // Returns the call on which the ranks disagree, or null.
  const Submission* take_sums(const Slots& own, const Slots& sums);
  [[noreturn]] void explain(const Submission& call) const;

  const Plugin& plugin_;
  int device_;
  std::shared_ptr<GroupHealth> health_;
  std::shared_ptr<Timeline> timeline_;

  std::mutex mutex_;
  std::condition_variable submitted_;
  std::condition_variable answered_;
  std::deque<Submission> calls_;  // the unconfirmed ones
  uint64_t confirmed_ = 0;
  size_t compared_ = 0;  // of calls_
  size_t ready_ = 0;     // of calls_: their prerequisites have succeeded here
  bool was_unanimous_ = false;
  bool is_parked_ = false;
  bool is_stopped_ = false;
  std::thread thread_;
};

}  // namespace anynpu::group
