// Communication itself: its deadlines, its success, and what its failure takes with it.
#include <pthread.h>

#include <algorithm>
#include <thread>

#include "tracker/work_tracker.h"
#include "warn.h"

namespace anynpu {
namespace {

constexpr Milliseconds kWatchInterval{50};
// A rank that has gone may have done its share, and then ours ends moments later.
constexpr Milliseconds kGraceForGonePeer{1000};
// A device has few events, and a stream holds about this many calls before queueing blocks anyway.
constexpr size_t kMostPendingWorks = 384;

}  // namespace

std::shared_ptr<Timeline> WorkTracker::open(std::shared_ptr<TimelineGroup> group,
                                            Timeline::Hooks hooks) {
  auto timeline =
      std::make_shared<Timeline>(Timeline{.group = std::move(group), .hooks = std::move(hooks)});
  const Lock lock(mutex_);
  if (!is_watched_) std::thread([this] { watch(); }).detach();
  is_watched_ = true;
  return timelines_.emplace_back(std::move(timeline));
}

void WorkTracker::close(Timeline& timeline) {
  Timeline::Hooks hooks;
  const Lock lock(mutex_);
  std::swap(hooks, timeline.hooks);
  std::erase_if(timelines_, [&](const auto& open) { return open.get() == &timeline; });
  stop_raising(
      [&](const Timeline& failed) { return &failed == &timeline && failed.group->was_raised; });
  if (!timelines_.empty()) return;
  poll();
  const std::lock_guard spares(spare_mutex_);
  for (anynpu_event* event : std::exchange(spare_events_, {})) {
    warn_on_failure([&] { plugin_.check(plugin_.runtime.event_destroy(event)); });
  }
}

PooledEvent WorkTracker::record_marker(anynpu_stream* stream) {
  anynpu_event* event = nullptr;
  if (const std::lock_guard lock(spare_mutex_); !spare_events_.empty()) {
    event = spare_events_.back();
    spare_events_.pop_back();
  }
  if (event == nullptr) plugin_.check(plugin_.runtime.event_create(0, &event));
  PooledEvent marker(event, [this](anynpu_event* used) {
    const std::lock_guard lock(spare_mutex_);
    spare_events_.push_back(used);
  });
  plugin_.check(plugin_.runtime.event_record(event, stream));
  return marker;
}

void WorkTracker::follow(const Timeline& timeline, anynpu_stream* stream) {
  Lock lock(mutex_);
  if (timeline.pending.empty() || timeline.pending.back().stream == stream) return;
  const PooledEvent ended = timeline.pending.back().ended;
  const Dependencies after = timeline.pending.back().after;
  lock.unlock();
  block(stream, ended.get(), after);
}

uint64_t WorkTracker::queue(const std::shared_ptr<Timeline>& timeline, const TrackedCall& call,
                            const Context& context, const std::function<void(Launch&)>& enqueue) {
  if (const uint64_t queued = count_of(*timeline); queued >= kMostPendingWorks) {
    wait_for_success({{{timeline, queued - kMostPendingWorks + 1}}});
  }
  follow(*timeline, context.stream);  // a communicator must not be busy on two streams
  Launch launch(context);
  const PooledEvent begun = record_marker(context.stream);

  Lock lock(mutex_);
  if (timeline->failure) raise(*timeline);
  StreamState& state = *launch.stream_;
  if (!state.blocked_by.empty()) raise(*state.blocked_by.front());
  const uint64_t count = timeline->queued() + 1;
  state.after.drop_succeeded();
  state.after.add({{{timeline, count}}});
  state.dependent.push_back({.after = state.after, .reached = begun});
  Timeline::Work& work = timeline->pending.emplace_back(Timeline::Work{.name = call.name,
                                                                       .timeout = context.timeout,
                                                                       .call = call.number,
                                                                       .stream = context.stream,
                                                                       .after = state.after,
                                                                       .begun = begun});
  if (call.waits_for_other_stream) work.stands_for.reset();
  lock.unlock();

  std::exception_ptr refusal;
  PooledEvent ended;
  try {
    enqueue(launch);
    ended = record_marker(context.stream);
  } catch (...) {
    refusal = std::current_exception();
    ended = begun;  // the caller hears of it, and a group without peers goes on
  }
  lock.lock();
  if (!timeline->failure) timeline->pending.back().ended = std::move(ended);
  if (refusal) std::rethrow_exception(refusal);
  if (timeline->failure) raise(*timeline);
  return count;
}

void WorkTracker::resolve(Timeline& timeline, uint64_t count, anynpu_stream* other) {
  const Lock lock(mutex_);
  if (timeline.failure) raise(timeline);
  timeline.pending.at(count - timeline.succeeded - 1).stands_for = streams_[other].after;
}

void WorkTracker::confirm(Timeline& timeline, uint64_t calls) {
  const Lock lock(mutex_);
  timeline.confirmed_calls = calls;
}

uint64_t WorkTracker::count_of(const Timeline& timeline) {
  const Lock lock(mutex_);
  return timeline.queued();
}

Dependencies WorkTracker::works_of(const std::shared_ptr<Timeline>& timeline) {
  const Lock lock(mutex_);
  return {{{timeline, timeline->failure ? timeline->succeeded + 1 : timeline->queued()}}};
}

// ---- Progress ----

void WorkTracker::poll() {
  for (const auto& timeline : timelines_) poll(*timeline);
  for (auto& [stream, state] : streams_) {
    while (!state.dependent.empty() && state.dependent.front().after.have_succeeded()) {
      state.dependent.pop_front();
    }
    if (!state.blocked_by.empty()) unblock(stream, state);
  }
}

void WorkTracker::poll(Timeline& timeline) {
  if (timeline.problem) return;
  size_t finished = 0;
  try {
    for (Timeline::Work& work : timeline.pending) {
      work.is_done = work.is_done || (work.ended && query_locked(work.stream, work.ended.get()));
      if (!work.is_done || work.call > timeline.confirmed_calls) break;
      if (!work.stands_for || !work.stands_for->have_succeeded()) break;
      ++finished;
    }
    if (finished == 0) return;
    timeline.hooks.check_communicator();  // failed work may pass its event too
  } catch (const Error& error) {
    if (!timeline.problem) timeline.problem = error;
    problem_found_.notify_one();
    return;
  }
  timeline.pending.erase(timeline.pending.begin(), timeline.pending.begin() + finished);
  timeline.succeeded += finished;
  timeline.peer_gone_since.reset();
}

// Throws why the oldest work will not end.
void WorkTracker::check_progress(Lock& lock, Timeline& timeline) {
  if (timeline.problem || timeline.pending.empty()) return;
  timeline.hooks.check_communicator();
  Timeline::Work& work = timeline.pending.front();
  const auto now = RunningClock::now();
  if (!work.runnable_since) {
    if (query_locked(work.stream, work.begun.get())) work.runnable_since = now;
    return;
  }
  if (now - *work.runnable_since >= work.timeout) {
    anynpu::fail(ANYNPU_TIMEOUT,
                 "{} timed out after {} ms on the device: a rank is late or stopped", work.name,
                 work.timeout.count());
  }
  const uint64_t succeeded = timeline.succeeded;
  const auto check_peers = timeline.hooks.check_peers;
  lock.unlock();
  try {
    check_peers();
    lock.lock();
  } catch (const Error&) {
    lock.lock();
    if (timeline.succeeded != succeeded) return;
    if (!timeline.peer_gone_since) timeline.peer_gone_since = now;
    if (now - *timeline.peer_gone_since >= kGraceForGonePeer) throw;
  }
}

void WorkTracker::watch() {
  pthread_setname_np(pthread_self(), "anynpu-watchdog");
  warn_on_failure([&] { plugin_.check(plugin_.runtime.set_device(device_)); });
  const auto is_blocked = [](const auto& entry) { return !entry.second.blocked_by.empty(); };
  const auto is_due = [](const auto& timeline) {
    return timeline->problem && !timeline->was_hook_told;
  };
  Lock lock(mutex_);
  while (!timelines_.empty() || std::ranges::any_of(streams_, is_blocked)) {
    problem_found_.wait_for(lock, kWatchInterval,
                            [&] { return std::ranges::any_of(timelines_, is_due); });
    poll();
    for (const auto& timeline : std::vector(timelines_)) {
      try {
        check_progress(lock, *timeline);
      } catch (const Error& error) {
        if (!timeline->problem) timeline->problem = error;
      }
      if (!is_due(timeline) || !timeline->hooks.report) continue;
      timeline->was_hook_told = true;
      const Error problem = *timeline->problem;
      const auto report = timeline->hooks.report;
      lock.unlock();
      report(problem);
      lock.lock();
    }
  }
  is_watched_ = false;
}

// ---- Failure ----

void WorkTracker::fail(Timeline& timeline, const Error& error) {
  const Lock lock(mutex_);
  const auto open = std::ranges::find(timelines_, &timeline, &std::shared_ptr<Timeline>::get);
  if (open == timelines_.end() || timeline.failure) return;
  poll();  // what has finished is not lost
  timeline.was_hook_told = true;
  fail_locked(*open, error);
  poll();
}

void WorkTracker::fail_locked(const std::shared_ptr<Timeline>& timeline, const Error& error) {
  timeline->problem = error;
  timeline->failure = std::make_shared<Error>(error);
  timeline->failed_at = RunningClock::now();
  if (!timeline->pending.empty()) device_failure_ = timeline;
  timeline->pending.clear();
  for (auto& [stream, state] : streams_) lose_dependent_work(state, timeline);

  for (const auto& other : timelines_) {
    const auto behind = std::ranges::find_if(
        other->pending, [](const Timeline::Work& work) { return work.after.failed() != nullptr; });
    if (behind == other->pending.end()) continue;
    fail_locked(other, other->group == timeline->group
                           ? error
                           : Error(ANYNPU_ABORTED,
                                   std::format("{} came after another group's failed work: {}",
                                               behind->name, error.what())));
    problem_found_.notify_one();
  }
}

void WorkTracker::lose_dependent_work(StreamState& state, const std::shared_ptr<Timeline>& cause) {
  const auto first = std::ranges::find_if(
      state.dependent, [](const DependentWork& part) { return part.after.failed() != nullptr; });
  const bool depends = std::ranges::any_of(state.after.items, [&](const Dependencies::Item& item) {
    return item.timeline == cause && item.count > cause->succeeded;
  });
  if (!depends || (first == state.dependent.end() && state.blocked_by.empty())) return;
  if (first != state.dependent.end()) state.abort_after = first->reached;
  for (auto part = first; part != state.dependent.end(); ++part) {
    for (const AddressRange& range : part->writes) lost_.add(range, cause->failure);
    cause->lost_host_copy |= part->writes_host_memory;
  }
  state.dependent.erase(first, state.dependent.end());
  state.blocked_by.push_back(cause);
  ++cause->blocked_streams;
}

void WorkTracker::unblock(anynpu_stream* stream, StreamState& state) {
  try {
    // An abort drops all that the stream holds, so its healthy work finishes first.
    if (state.abort_after && !query_locked(stream, state.abort_after.get())) return;
    state.abort_after.reset();
    if (!state.is_aborted && plugin_.runtime.stream_abort != nullptr) {
      state.is_aborted = state.launches == 0;  // else more work may follow
      const anynpu_status status = plugin_.runtime.stream_abort(stream);
      if (status != ANYNPU_UNSUPPORTED) warn_on_failure([&] { plugin_.check(status); });
    }
    if (state.launches > 0 || !query_locked(stream, nullptr)) return;
  } catch (const Error&) {
    state.abort_after.reset();  // the failed work's own fault
    return;
  }
  // The stream's waits were dropped too, so new work must not overtake what they stood for.
  Dependencies healthy = state.after;
  healthy.drop_failed();
  if (!healthy.have_succeeded()) return;
  for (const auto& cause : std::exchange(state.blocked_by, {})) --cause->blocked_streams;
  state.is_aborted = false;
}

void WorkTracker::start_afresh() {
  Lock lock(mutex_);
  const auto may_yet_unblock = [](const auto& entry) {
    const auto& causes = entry.second.blocked_by;
    return !causes.empty() && RunningClock::now() < causes.front()->failed_at + kUnblockTime;
  };
  for (const Backoff backoff; std::ranges::any_of(streams_, may_yet_unblock); poll()) {
    lock.unlock();
    backoff.pause();
    lock.lock();
  }
  stop_raising(
      [](const Timeline& failed) { return failed.group->was_raised || !failed.lost_host_copy; });
}

void WorkTracker::stop_raising(const std::function<bool(const Timeline&)>& is_old_news) {
  for (auto& [stream, state] : streams_) {
    if (!state.blocked_by.empty()) continue;
    std::erase_if(state.after.items, [&](const Dependencies::Item& item) {
      return item.timeline->failure && is_old_news(*item.timeline);
    });
  }
  if (device_failure_ && is_old_news(*device_failure_)) device_failure_.reset();
}

}  // namespace anynpu
