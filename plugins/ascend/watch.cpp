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

}  // namespace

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

void Watch::follow(Health& owner, std::string_view what, const anynpu_call& call) {
  const std::lock_guard lock(mutex_);
  if (spare_events_.empty()) {
    aclrtEvent event = nullptr;
    call_acl(cann().acl.aclrtCreateEventExWithFlag, &event, kEventProgress);
    spare_events_.push_back(event);
  }
  call_acl(cann().acl.aclrtRecordEvent, spare_events_.back(), call.stream);
  const std::chrono::milliseconds timeout(std::min(call.timeout_ms, kLongestTimeoutMs));
  pending_.push_back({.owner = &owner,
                      .what = what,
                      .timeout_ms = call.timeout_ms,
                      .deadline = Clock::now() + timeout,
                      .stream = call.stream,
                      .done = spare_events_.back(),
                      .blocks = {{call.stream, ++ticks_}}});
  spare_events_.pop_back();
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
    Loss loss{.error = error, .from = from};
    try {
      if (cann().chip.aborts_streams) {
        call_acl(cann().acl.aclrtStreamAbort, stream);
        loss.dropped_until = ++ticks_;
      }
    } catch (const Error& further) {
      loss.error = Error(error.status(), std::format("{}; then {}", error.what(), further.what()));
    }
    losses_.insert_or_assign(stream, loss);
  }
}

void Watch::drain(Health& owner) {
  aclrtEvent next = nullptr;
  const auto settled = [&] {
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

void Watch::forget(const Health& owner) {
  const std::lock_guard lock(mutex_);
  for (const Pending& work : pending_) {
    if (work.owner == &owner) spare_events_.push_back(work.done);
  }
  std::erase_if(pending_, [&](const Pending& work) { return work.owner == &owner; });
  Cleanup cleanup;
  for (aclrtEvent event : std::exchange(spare_events_, {})) {
    cleanup.run([&] { call_acl(cann().acl.aclrtDestroyEvent, event); });
  }
  cleanup.finish();
}

void Watch::forget(aclrtStream stream) {
  const std::lock_guard lock(mutex_);
  losses_.erase(stream);
  for (Pending& work : pending_) work.blocks.erase(stream);
}

bool Watch::has_pending_work() {
  const std::lock_guard lock(mutex_);
  retire_finished();
  return !pending_.empty() || std::ranges::any_of(losses_, [](const auto& entry) {
    return entry.second.dropped_until == 0;
  });
}

bool Watch::link(aclrtStream stream, const Mark& mark) {
  const std::lock_guard lock(mutex_);
  const uint64_t now = ++ticks_;
  for (Pending& work : pending_) {
    const auto source = work.blocks.find(mark.stream);
    if (source != work.blocks.end() && source->second < mark.tick) work.blocks.emplace(stream, now);
  }
  const auto found = losses_.find(mark.stream);
  if (found == losses_.end()) return true;
  if (found->second.dropped_until == 0 && is_idle(mark.stream)) {
    found->second.dropped_until = now;
  }
  const Loss loss = found->second;
  const bool is_dropped = mark.tick < loss.dropped_until;
  if (mark.tick < loss.from || (!is_dropped && loss.dropped_until != 0)) return !is_dropped;
  // The stream goes on without the results that it asked for, so it inherits the failure.
  const Loss fresh{.error = loss.error, .from = now, .dropped_until = kNothingDropped};
  Loss& inherited = losses_.try_emplace(stream, fresh).first->second;
  inherited.error = loss.error;
  inherited.reported = false;
  return false;
}

bool Watch::was_dropped(const Mark& mark) {
  const std::lock_guard lock(mutex_);
  const auto loss = losses_.find(mark.stream);
  return loss != losses_.end() && mark.tick < loss->second.dropped_until;
}

void Watch::report(aclrtStream stream, Loss& loss) {
  // Waiting for a stream that could not be emptied would last until HCCL's own timeout.
  if (loss.dropped_until == 0 && is_idle(stream)) loss.dropped_until = ++ticks_;
  if (!std::exchange(loss.reported, true) || loss.dropped_until == 0) throw Error(loss.error);
}

int32_t Watch::ms_to_deadline() const {
  if (pending_.empty()) return kForever;
  const auto deadline = std::ranges::min_element(pending_, {}, &Pending::deadline)->deadline;
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
  return static_cast<int32_t>(std::clamp<int64_t>(left.count(), 1, kLongestWaitMs));
}

// The runtime logs a snapshot at each timeout, so the wait is not cut into short slices.
void Watch::wait(std::string_view name, const std::function<aclError(int32_t)>& synchronize,
                 const std::function<bool()>& settled) {
  for (;;) {
    std::unique_lock lock(mutex_);
    if (settled()) return;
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
    // Work that failed may have been a collective, and one on another stream may have failed.
    const bool was_emptied = code == ACL_ERROR_RT_STREAM_ABORT;
    while (failure && !was_emptied && !pending_.empty())
      drop_work(*pending_.front().owner, *failure);
    retire_finished();
    // If we emptied the stream, our reason says more than the runtime's.
    if (settled() && was_emptied) return;
    if (failure) throw Error(*failure);
    return;
  }
}

void Watch::synchronize(aclrtStream stream) {
  const auto& function = cann().acl.aclrtSynchronizeStreamWithTimeout;
  wait(
      function.name(), [&](int32_t ms) { return function(stream, ms); },
      [&] {
        if (const auto loss = losses_.find(stream); loss != losses_.end()) {
          report(stream, loss->second);
        }
        return false;
      });
}

void Watch::synchronize(aclrtEvent event, const Mark& mark) {
  const auto& function = cann().acl.aclrtSynchronizeEventWithTimeout;
  wait(
      function.name(), [&](int32_t ms) { return function(event, ms); },
      [&] {
        const auto found = losses_.find(mark.stream);
        if (found == losses_.end()) return false;
        Loss& loss = found->second;
        const bool is_dropped = mark.tick < loss.dropped_until;
        if (loss.from < mark.tick) {
          if (is_dropped) loss.reported = false;
          report(mark.stream, loss);
        }
        return is_dropped;
      });
}

void Watch::synchronize_device() {
  const auto& function = cann().acl.aclrtSynchronizeDeviceWithTimeout;
  wait(function.name(), std::cref(function), [&] {
    std::optional<Error> first;
    for (auto& [stream, loss] : losses_) {
      try {
        report(stream, loss);
      } catch (const Error& error) {
        if (!first) first = error;
      }
    }
    if (first) throw Error(*first);
    return false;
  });
}

}  // namespace anynpu::ascend
