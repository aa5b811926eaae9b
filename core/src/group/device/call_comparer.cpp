#include "group/device/call_comparer.h"

#include <pthread.h>

#include <string_view>

#include "warn.h"

namespace anynpu::group {
namespace {

// Calls gather this long between two exchanges, so that submitting one wakes no thread.
constexpr std::chrono::microseconds kGatherTime{100};
// After an exchange that settled nothing.
constexpr Milliseconds kIdleTime{1};

template <typename Value>
uint64_t hash_of(const Value& value) {
  static_assert(std::has_unique_object_representations_v<Value>);
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(&value), sizeof(value)});
}

bool offers_to_fuse(const CallComparer::Submission& call) {
  return call.signature.common.family == Signature::Family::kOffer;
}

Context without_deadline() { return {.plugin = &host_plugin(), .timeout = kLongestTimeout}; }

}  // namespace

CallComparer::CallComparer(const Plugin& plugin, int device, std::shared_ptr<GroupHealth> health,
                           std::shared_ptr<Timeline> timeline)
    : plugin_(plugin),
      device_(device),
      health_(std::move(health)),
      timeline_(std::move(timeline)) {}

CallComparer::~CallComparer() {
  Lock lock(mutex_);
  is_stopped_ = true;
  const bool is_busy = !calls_.empty();
  submitted_.notify_one();
  lock.unlock();
  if (is_busy) health_->fail({ANYNPU_ABORTED, "the group was destroyed with unfinished work"});
  if (thread_.joinable()) thread_.join();
}

uint64_t CallComparer::submit(Submission call) {
  const Lock lock(mutex_);
  if (!thread_.joinable()) thread_ = std::thread([this] { work(); });
  if (is_parked_ || call.vote != 0) submitted_.notify_one();
  calls_.push_back(std::move(call));
  return confirmed_ + calls_.size();
}

template <typename Reached>
void CallComparer::wait(Lock& lock, const Context& context, const Reached& reached) {
  while (
      !answered_.wait_for(lock, kPollInterval, [&] { return reached() || health_->is_broken(); })) {
    lock.unlock();
    check_interrupt(context);
    lock.lock();
  }
  if (!reached()) health_->check();
}

bool CallComparer::is_unanimous(const Context& context) {
  Lock lock(mutex_);
  wait(lock, context, [&] { return compared_ == calls_.size(); });
  return was_unanimous_;
}

void CallComparer::wait_for_confirmation(const Context& context) {
  Lock lock(mutex_);
  wait(lock, context, [&] { return calls_.empty(); });
}

void CallComparer::note_ready_calls() {
  WorkTracker& tracker = WorkTracker::of(plugin_, device_);
  // A prerequisite that fails takes this group's work with it, and so ends this thread.
  while (ready_ < calls_.size() && tracker.was_dropped(calls_[ready_].prerequisites) == false) {
    ++ready_;
  }
}

// An offer takes no slot for readiness, because the peers may have made none.
CallComparer::Slots CallComparer::own_slots() const {
  Slots slots{};
  for (size_t i = 0; i < kSlots && compared_ + i < calls_.size(); ++i) {
    const Submission& call = calls_[compared_ + i];
    slots[i] = {.present = 1,
                .offers = offers_to_fuse(call) ? 1U : 0U,
                .hash = hash_of(call.signature.common) + call.signature.balance,
                .vote = call.vote != 0 ? hash_of(call.vote) : 0};
  }
  for (size_t i = 0, slot = 0; i < ready_ && slot < kSlots; ++i) {
    if (!offers_to_fuse(calls_[i])) slots[slot++].ready = 1;
  }
  return slots;
}

// The sum of hashes is the group's size times this rank's only if all are equal.
const CallComparer::Submission* CallComparer::take_sums(const Slots& own, const Slots& sums) {
  const auto ranks = static_cast<uint64_t>(health_->host().size());
  const Submission* disputed = nullptr;
  for (size_t i = 0; i < kSlots && sums[i].present == ranks; ++i) {
    const Submission& call = calls_[compared_];
    const bool has_offers = sums[i].offers != 0;
    if (has_offers && !offers_to_fuse(call)) break;
    if (!has_offers && sums[i].hash != ranks * (own[i].hash - call.signature.balance)) {
      disputed = &call;
      break;
    }
    was_unanimous_ = call.vote != 0 && sums[i].vote == ranks * own[i].vote;
    ++compared_;
    if (has_offers) break;  // the slots after it are out of step
  }
  for (size_t slot = 0; compared_ > 0; --compared_, ++confirmed_) {
    if (!offers_to_fuse(calls_.front())) {
      if (slot == kSlots || sums[slot].ready != ranks) break;
      ++slot;
    }
    calls_.pop_front();
    ready_ -= ready_ > 0 ? 1 : 0;
  }
  return disputed;
}

void CallComparer::explain(const Submission& call) const {
  Engine& host = health_->host();
  host.agree(call.signature, without_deadline());
  const Collective collective{
      .kind = static_cast<anynpu_collective_kind>(call.signature.common.kind),
      .dtype = call.signature.common.dtype};
  fail_lengths(collective, host.all_gather<int64_t>(call.lengths, without_deadline()),
               host.place());
}

void CallComparer::work() {
  pthread_setname_np(pthread_self(), "anynpu-compare");
  Lock lock(mutex_);
  try {
    const DeviceGuard guard(plugin_, device_);
    while (!is_stopped_ && !health_->is_broken()) {
      if (calls_.empty()) {
        is_parked_ = true;
        submitted_.wait(lock);
        is_parked_ = false;
        continue;
      }
      note_ready_calls();
      const Slots own = own_slots();
      const std::pair before(confirmed_, compared_);
      if (own[0].present != 0 || own[0].ready != 0) {
        Slots sums = own;
        const Span all{sums.data(), sizeof(sums) / sizeof(uint64_t)};
        lock.unlock();
        health_->host().run(
            {.kind = ANYNPU_ALL_REDUCE, .dtype = ANYNPU_UINT64, .send = &all, .recv = &all},
            without_deadline());
        lock.lock();
        const Submission* disputed = take_sums(own, sums);
        WorkTracker::of(plugin_, device_).confirm(*timeline_, confirmed_);
        answered_.notify_all();
        if (disputed != nullptr) {
          lock.unlock();
          explain(*disputed);
        }
      }
      const bool has_moved = std::pair(confirmed_, compared_) != before;
      if (has_moved && compared_ < calls_.size()) continue;
      submitted_.wait_for(lock, has_moved ? kGatherTime : kIdleTime);
    }
  } catch (...) {
    if (lock) lock.unlock();
    health_->fail(to_error(std::current_exception()));
    lock.lock();
  }
  answered_.notify_all();
}

}  // namespace anynpu::group
