#include "plugins/ascend/watch.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "plugins/ascend/cleanup.h"

namespace anynpu::ascend {
namespace {

constexpr int32_t kForever = -1;
constexpr uint64_t kNothingDropped = 1;  // no mark has a lower tick
constexpr int64_t kLongestWaitMs = std::numeric_limits<int32_t>::max();
// Keeps deadlines inside the clock's range.
constexpr int64_t kLongestTimeoutMs = int64_t{1} << 40;

bool is_idle(aclrtStream stream) {
  aclrtStreamStatus status = 0;
  call_acl(cann().acl.aclrtStreamQuery, stream, &status);
  return status == ACL_STREAM_STATUS_COMPLETE;
}

bool is_complete(aclrtEvent event) {
  aclrtEventRecordedStatus status = 0;
  call_acl(cann().acl.aclrtQueryEventStatus, event, &status);
  return status == ACL_EVENT_RECORDED_STATUS_COMPLETE;
}

}  // namespace

aclrtEvent Watch::spare_event() {
  const std::lock_guard lock(mutex_);
  aclrtEvent event = nullptr;
  if (spare_events_.empty()) {
    call_acl(cann().acl.aclrtCreateEventExWithFlag, &event, kEventProgress);
  } else {
    event = spare_events_.back();
    spare_events_.pop_back();
  }
  return event;
}

void Watch::follow(Health& owner, std::string_view what, const anynpu_call& call) {
  aclrtEvent done = spare_event();
  const aclError code = cann().acl.aclrtRecordEvent(done, call.stream);
  const std::lock_guard lock(mutex_);
  if (code != ACL_SUCCESS) {
    spare_events_.push_back(done);
    throw acl_error("aclrtRecordEvent", code);
  }
  const std::chrono::milliseconds timeout(std::min(call.timeout_ms, kLongestTimeoutMs));
  pending_.push_back({.owner = &owner,
                      .what = what,
                      .timeout_ms = call.timeout_ms,
                      .deadline = Clock::now() + timeout,
                      .stream = call.stream,
                      .done = done,
                      .blocks = {{call.stream, ++ticks_}}});
  if (owner.failure) drop_work(owner, *owner.failure);  // aborted during the launch
  // Only from the front, so that a long queue costs each launch nothing.
  while (pending_.size() > 1 && retire(0)) {
  }
  if (owner.failure) throw Error(*owner.failure);
}

void Watch::throw_if_failed(const Health& owner) {
  const std::lock_guard lock(mutex_);
  if (owner.failure) throw Error(*owner.failure);
}

void Watch::fail(Health& owner, const Error& error) {
  const std::lock_guard lock(mutex_);
  if (owner.failure) return;
  retire_finished();
  drop_work(owner, error);
}

void Watch::poll() {
  const std::lock_guard lock(mutex_);
  retire_finished();
  const auto is_overdue = [now = Clock::now()](const Pending& work) {
    return work.deadline <= now;
  };
  for (auto late = std::ranges::find_if(pending_, is_overdue); late != pending_.end();
       late = std::ranges::find_if(pending_, is_overdue)) {
    drop_work(*late->owner,
              Error(ANYNPU_TIMEOUT,
                    std::format("{} timed out after {} ms: a peer is missing, late or has failed",
                                late->what, late->timeout_ms)));
  }
}

bool Watch::retire(size_t index) {
  const Pending& work = pending_[index];
  try {
    if (!is_complete(work.done)) return false;
  } catch (const Error& error) {
    drop_work(*work.owner, Error(error.status(), std::format("{}: {}", work.what, error.what())));
    return true;
  }
  spare_events_.push_back(work.done);
  pending_.erase(pending_.begin() + static_cast<ptrdiff_t>(index));
  return true;
}

void Watch::retire_finished() {
  for (size_t index = 0; index < pending_.size();) {
    if (!retire(index)) ++index;
  }
}

void Watch::drop_work(Health& owner, const Error& error) {
  if (!owner.failure) owner.failure = error;
  std::map<aclrtStream, uint64_t> blocked;
  // A communicator that has work on a stream that is emptied fails too.
  const auto is_lost = [&](const Pending& work) {
    return work.owner->failure || blocked.contains(work.stream);
  };
  for (auto work = std::ranges::find_if(pending_, is_lost); work != pending_.end();
       work = std::ranges::find_if(pending_, is_lost)) {
    if (!work->owner->failure) {
      work->owner->failure.emplace(
          ANYNPU_ABORTED, std::format("{} was dropped with the work of another communicator: {}",
                                      work->what, error.what()));
    }
    for (const auto& [stream, tick] : work->blocks) {
      uint64_t& from = blocked.try_emplace(stream, tick).first->second;
      from = std::min(from, tick);
    }
    spare_events_.push_back(work->done);
    pending_.erase(work);
  }
  for (const auto& [stream, from] : blocked) {
    empty(stream, {.error = error, .cause = &owner, .from = from});
  }
}

// For a fault that may have been in any of it.
void Watch::drop_all_work(const Error& error) {
  while (!pending_.empty()) drop_work(*pending_.front().owner, error);
}

bool Watch::ask(const std::function<bool()>& question) {
  try {
    return question();
  } catch (const Error& error) {
    drop_all_work(error);
    throw;
  }
}

bool Watch::query(aclrtStream stream) {
  const std::lock_guard lock(mutex_);
  return ask([&] { return is_idle(stream); });
}

bool Watch::query(aclrtEvent event, const Mark& mark) {
  std::unique_lock lock(mutex_);
  if (ask([&] { return is_complete(event); })) return true;
  lock.unlock();
  return was_dropped(mark);
}

void Watch::empty(aclrtStream stream, Loss loss) {
  try {
    if (cann().chip.aborts_streams) {
      call_acl(cann().acl.aclrtStreamAbort, stream);
      loss.dropped_until = ++ticks_;
    }
  } catch (const Error& further) {
    loss.error =
        Error(loss.error.status(), std::format("{}; then {}", loss.error.what(), further.what()));
  }
  losses_.insert_or_assign(stream, std::move(loss));
}

void Watch::drain(const Health& owner) {
  aclrtEvent next = nullptr;
  const auto settled = [&](bool /*waited*/) {
    retire_finished();
    const auto work = std::ranges::find(pending_, &owner, &Pending::owner);
    next = work != pending_.end() ? work->done : nullptr;
    return next == nullptr;
  };
  const auto& function = cann().acl.aclrtSynchronizeEventWithTimeout;
  do {
    wait(function.name(), [&](int32_t ms) { return function(next, ms); }, settled);
  } while (next != nullptr);
}

void Watch::close(Health& owner) {
  const std::lock_guard alone(closing_);
  Cleanup cleanup;
  cleanup.run([&] { drain(owner); });
  const std::lock_guard lock(mutex_);
  drop_work(owner, Error(ANYNPU_ABORTED, "the communicator was destroyed"));
  for (auto& [stream, loss] : losses_) {
    if (loss.cause == &owner) loss.cause = nullptr;
  }
  for (aclrtEvent event : std::exchange(spare_events_, {})) {
    cleanup.run([&] { call_acl(cann().acl.aclrtDestroyEvent, event); });
  }
  cleanup.finish();
}

void Watch::start_afresh() {
  const std::lock_guard lock(mutex_);
  for (auto& [stream, loss] : losses_) loss.reported |= loss.cause == nullptr;
}

void Watch::forget(aclrtStream stream) {
  const std::lock_guard lock(mutex_);
  losses_.erase(stream);
  for (Pending& work : pending_) work.blocks.erase(stream);
}

bool Watch::has_pending_work() {
  const std::lock_guard lock(mutex_);
  retire_finished();
  return !pending_.empty() ||
         std::ranges::any_of(losses_, [](const auto& entry) { return entry.second.is_stuck(); });
}

Watch::Loss* Watch::loss_of(aclrtStream stream) {
  const auto found = losses_.find(stream);
  if (found == losses_.end()) return nullptr;
  if (found->second.is_stuck() && is_idle(stream)) found->second.dropped_until = ++ticks_;
  return &found->second;
}

// Notes that the stream waits for the mark. False if that would never be reached.
bool Watch::link(aclrtStream stream, const Mark& mark) {
  const uint64_t now = ++ticks_;
  for (Pending& work : pending_) {
    const auto source = work.blocks.find(mark.stream);
    if (source != work.blocks.end() && source->second < mark.tick) work.blocks.emplace(stream, now);
  }
  const Loss* loss = loss_of(mark.stream);
  if (loss == nullptr) return true;
  const bool is_dropped = mark.tick < loss->dropped_until;
  if (mark.tick < loss->from || !(is_dropped || loss->is_stuck())) return !is_dropped;
  // The stream goes on without the results that it asked for, so it inherits the failure.
  const Loss fresh{.error = loss->error, .from = now, .dropped_until = kNothingDropped};
  Loss& inherited = losses_.try_emplace(stream, fresh).first->second;
  inherited.error = loss->error;
  inherited.cause = loss->cause;
  inherited.reported = false;
  return false;
}

void Watch::block(aclrtStream stream, aclrtEvent event, const Mark& mark) {
  std::unique_lock lock(mutex_);
  if (!link(stream, mark)) return;
  lock.unlock();
  call_acl(cann().acl.aclrtStreamWaitEvent, stream, event);
  lock.lock();
  // The record may have been dropped just before the wait was queued.
  const auto loss = losses_.find(mark.stream);
  if (loss != losses_.end() && mark.tick < loss->second.dropped_until) {
    empty(stream, {.error = loss->second.error, .cause = loss->second.cause, .from = mark.tick});
  }
}

bool Watch::was_dropped(const Mark& mark) {
  const std::lock_guard lock(mutex_);
  const auto loss = losses_.find(mark.stream);
  return loss != losses_.end() && mark.tick < loss->second.dropped_until;
}

// Later work finishes first, so that the caller may free its buffers. But waiting for a stream
// that could not be emptied would last until HCCL's own timeout.
void Watch::report(Loss& loss, bool waited) {
  if (!loss.is_stuck() && (!waited || loss.reported)) return;
  loss.reported = true;
  throw Error(loss.error);
}

int32_t Watch::ms_to_deadline() const {
  if (pending_.empty()) return kForever;
  const auto deadline = std::ranges::min_element(pending_, {}, &Pending::deadline)->deadline;
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
  return static_cast<int32_t>(std::clamp<int64_t>(left.count(), 1, kLongestWaitMs));
}

// The runtime logs a snapshot at each timeout, so the wait is not cut into short slices.
void Watch::wait(std::string_view name, const std::function<aclError(int32_t)>& synchronize,
                 const std::function<bool(bool)>& settled) {
  for (;;) {
    std::unique_lock lock(mutex_);
    if (settled(false)) return;
    const int32_t limit = ms_to_deadline();
    lock.unlock();
    const aclError code = synchronize(limit);
    if (limit != kForever &&
        (code == ACL_ERROR_RT_STREAM_SYNC_TIMEOUT || code == ACL_ERROR_RT_EVENT_SYNC_TIMEOUT)) {
      take_error_text();
      poll();
      continue;
    }
    std::optional<Error> failure;
    if (code != ACL_SUCCESS) failure = acl_error(name, code);
    lock.lock();
    const bool was_emptied = code == ACL_ERROR_RT_STREAM_ABORT;
    if (failure && !was_emptied) drop_all_work(*failure);
    retire_finished();  // a collective that this work waited for may have failed
    // If we emptied the stream, our reason says more than the runtime's.
    if (settled(true) && was_emptied) return;
    if (failure) throw Error(*failure);
    return;
  }
}

void Watch::synchronize(aclrtStream stream) {
  const auto settled = [&](bool waited) {
    if (Loss* loss = loss_of(stream)) report(*loss, waited);
    return false;
  };
  const auto& function = cann().acl.aclrtSynchronizeStreamWithTimeout;
  wait(function.name(), [&](int32_t ms) { return function(stream, ms); }, settled);
}

void Watch::synchronize(aclrtEvent event, const Mark& mark) {
  const auto settled = [&](bool waited) {
    Loss* loss = loss_of(mark.stream);
    if (loss == nullptr) return false;
    const bool is_dropped = mark.tick < loss->dropped_until;
    if (loss->from < mark.tick) {
      if (is_dropped) loss->reported = false;  // this record failed, however often one asks
      report(*loss, waited || is_dropped);
    }
    return is_dropped;
  };
  const auto& function = cann().acl.aclrtSynchronizeEventWithTimeout;
  wait(function.name(), [&](int32_t ms) { return function(event, ms); }, settled);
}

void Watch::synchronize_device() {
  const auto settled = [&](bool waited) {
    Cleanup each;
    for (const auto& [stream, loss] : losses_) each.run([&] { report(*loss_of(stream), waited); });
    each.finish();
    return false;
  };
  const auto& function = cann().acl.aclrtSynchronizeDeviceWithTimeout;
  wait(function.name(), std::cref(function), settled);
}

}  // namespace anynpu::ascend
