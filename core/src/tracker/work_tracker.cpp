// What comes after communication: launches, events, waits and queries.
#include "tracker/work_tracker.h"

#include <algorithm>

#include "anynpu/allocator.h"

namespace anynpu {

thread_local bool WorkTracker::holds_a_gate = false;

WorkTracker& WorkTracker::of(const Plugin& plugin, int device) {
  thread_local WorkTracker* latest = nullptr;
  if (latest != nullptr && &latest->plugin_ == &plugin && latest->device_ == device) return *latest;
  static std::mutex mutex;
  static auto& all = *new std::map<std::pair<const Plugin*, int>, WorkTracker*>;
  const std::lock_guard lock(mutex);
  WorkTracker*& tracker = all[{&plugin, device}];
  if (tracker == nullptr) tracker = new WorkTracker(plugin, device);
  return *(latest = tracker);
}

// ---- Launches ----

WorkTracker::Launch::Launch(const Context& context) : context_(context) {
  if (context.plugin->has(ANYNPU_HOST_MEMORY)) return;
  WorkTracker& tracker = of(context);
  Lock lock(tracker.mutex_);
  stream_ = &tracker.begin_launch(lock, context.stream);
  tracker_ = &tracker;
}

WorkTracker::Launch::~Launch() {
  if (tracker_ == nullptr) return;
  const Lock lock(tracker_->mutex_);
  --stream_->launches;
}

void WorkTracker::Launch::reads(const void* data, size_t bytes) {
  if (tracker_ == nullptr) return;
  Lock lock(tracker_->mutex_);
  const LostMemory::Cause cause = tracker_->lost_.find({data, bytes});
  lock.unlock();
  // Another library reuses its memory unseen, so what is known of that may be out of date.
  if (!cause || !Allocator::of(*context_.plugin, context_.device).contains(data)) return;
  anynpu::fail(ANYNPU_ABORTED, "a tensor depends on communication that failed: {}", cause->what());
}

void WorkTracker::Launch::reads(std::span<const Tensor> tensors) {
  if (tracker_ == nullptr) return;
  for (const Tensor& tensor : tensors) reads(tensor.data, extent_bytes(tensor));
}

void WorkTracker::Launch::writes(const void* data, size_t bytes, bool leaves_gaps) {
  if (tracker_ == nullptr) return;
  const Lock lock(tracker_->mutex_);
  const AddressRange range(data, bytes);
  if (!stream_->blocked_by.empty()) {
    tracker_->lost_.add(range, stream_->blocked_by.front()->failure);
    return;
  }
  if (!leaves_gaps) tracker_->lost_.remove(range);
  if (!stream_->dependent.empty()) stream_->dependent.back().writes.push_back(range);
}

void WorkTracker::Launch::writes(std::span<const Tensor> tensors) {
  if (tracker_ == nullptr) return;
  for (const Tensor& tensor : tensors) {
    const size_t bytes = extent_bytes(tensor);
    writes(tensor.data, bytes, bytes > element_count(tensor) * size_of(tensor.dtype));
  }
}

void WorkTracker::Launch::writes_host_memory() {
  if (tracker_ == nullptr) return;
  const Lock lock(tracker_->mutex_);
  if (!stream_->blocked_by.empty()) raise(*stream_->blocked_by.front());
  if (!stream_->dependent.empty()) stream_->dependent.back().writes_host_memory = true;
}

// New work does not inherit a failure: the memory that it reads is checked instead.
WorkTracker::StreamState& WorkTracker::begin_launch(Lock& lock, anynpu_stream* stream) {
  StreamState& state = streams_[stream];
  wait_until_unblocked(
      lock, [&] { return state.blocked_by.empty() ? nullptr : state.blocked_by.front().get(); });
  for (const auto& [timeline, count] : state.after.items) {
    if (timeline->lost_host_copy && !timeline->group->was_raised) raise(*timeline);
  }
  state.after.drop_failed();
  if (device_failure_ && device_failure_->group->was_raised) device_failure_.reset();
  ++state.launches;
  return state;
}

void WorkTracker::wait_until_unblocked(Lock& lock, const std::function<Timeline*()>& failed) {
  if (failed() == nullptr) return;
  for (const Backoff backoff;;) {
    poll();
    Timeline* timeline = failed();
    if (timeline == nullptr) return;
    if (RunningClock::now() > timeline->failed_at + kUnblockTime) raise(*timeline);
    lock.unlock();
    backoff.pause();
    lock.lock();
  }
}

void WorkTracker::raise(Timeline& failed) {
  failed.group->was_raised = true;
  throw Error(*failed.failure);
}

// ---- Events ----

void WorkTracker::record(anynpu_event* event, anynpu_stream* stream, Dependencies& recorded_after) {
  if (plugin_.has(ANYNPU_HOST_MEMORY)) {
    return plugin_.check(plugin_.runtime.event_record(event, stream));
  }
  Lock lock(mutex_);
  StreamState& state = streams_[stream];
  if (state.blocked_by.empty()) {
    ++state.launches;
    lock.unlock();
    const anynpu_status status = plugin_.runtime.event_record(event, stream);
    lock.lock();
    --state.launches;
    plugin_.check(status);
  }
  state.after.drop_succeeded();
  recorded_after = state.after;
}

void WorkTracker::block(anynpu_stream* stream, anynpu_event* event,
                        const Dependencies& recorded_after) {
  const Context context{.plugin = &plugin_, .device = device_, .stream = stream};
  const Launch launch(context);
  if (launch.tracker_ == nullptr) {
    return plugin_.check(plugin_.runtime.stream_wait_event(stream, event));
  }
  StreamState& state = *launch.stream_;
  Lock lock(mutex_);
  // A copy, since the event may be recorded again while the lock is released.
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization)
  const Dependencies awaited = recorded_after;
  DependentWork part{.after = state.after};
  const bool is_new = part.after.add(awaited);
  if (is_new && plugin_.runtime.stream_abort != nullptr) {
    lock.unlock();
    part.reached = record_marker(stream);
    lock.lock();
  }
  if (awaited.failed() != nullptr) {
    // The record may have been dropped, and then the wait would never end.
    wait_until_unblocked(lock, [&] {
      Timeline* failed = awaited.failed();
      return failed->blocked_streams > 0 ? failed : nullptr;
    });
    state.after.add(awaited);
    return;
  }
  state.after.add(awaited);
  part.after = state.after;
  if (is_new && state.blocked_by.empty()) state.dependent.push_back(std::move(part));
  lock.unlock();
  plugin_.check(plugin_.runtime.stream_wait_event(stream, event));
}

// ---- Waits ----

Dependencies WorkTracker::copy_of(const Dependencies& recorded_after) {
  if (plugin_.has(ANYNPU_HOST_MEMORY)) return {};
  const Lock lock(mutex_);
  return recorded_after;
}

Dependencies WorkTracker::dependencies_of(anynpu_stream* stream) {
  if (plugin_.has(ANYNPU_HOST_MEMORY)) return {};
  const Lock lock(mutex_);
  Dependencies& after = streams_[stream].after;
  after.drop_succeeded();
  return after;
}

Dependencies WorkTracker::prerequisites_of(const Context& context, const TimelineGroup& group) {
  const Launch new_work(context);
  Dependencies after = dependencies_of(context.stream);
  std::erase_if(after.items,
                [&](const auto& item) { return item.timeline->group.get() == &group; });
  return after;
}

Dependencies WorkTracker::dependencies_of_device() {
  if (plugin_.has(ANYNPU_HOST_MEMORY)) return {};
  if (holds_a_gate) {
    anynpu::fail(ANYNPU_OUT_OF_MEMORY, "{} device {} has no memory left for a group's call",
                 plugin_.name, device_);
  }
  const Lock lock(mutex_);
  Dependencies all;
  const auto add = [&](const std::shared_ptr<Timeline>& timeline) {
    all.add({{{timeline, timeline->failure ? timeline->succeeded + 1 : timeline->queued()}}});
  };
  for (const auto& timeline : timelines_) {
    if (!timeline->failure) add(timeline);
  }
  for (const auto& [stream, state] : streams_) std::ranges::for_each(state.blocked_by, add);
  if (device_failure_) add(device_failure_);
  return all;
}

bool WorkTracker::have_succeeded(const Dependencies& works) {
  if (works.items.empty()) return true;
  const Lock lock(mutex_);
  if (!works.have_succeeded()) poll();
  if (Timeline* failed = works.failed()) raise(*failed);
  return works.have_succeeded();
}

// Polls, because a wait inside the SDK could not be ended on a chip that can't drop work.
void WorkTracker::wait_for_success(const Dependencies& works) {
  if (works.items.empty()) return;
  for (const Backoff backoff; !have_succeeded(works);) backoff.pause();
}

std::optional<bool> WorkTracker::was_dropped(const Dependencies& works) {
  if (works.items.empty()) return false;
  const Lock lock(mutex_);
  if (!works.have_succeeded()) poll();
  if (works.have_succeeded()) return false;
  const bool have_ended = std::ranges::all_of(works.items, [](const Dependencies::Item& item) {
    const Timeline& timeline = *item.timeline;
    return item.count <= timeline.succeeded || (timeline.failure && timeline.blocked_streams == 0);
  });
  return have_ended ? std::optional(true) : std::nullopt;
}

bool WorkTracker::wait_for_end(const Dependencies& works) {
  if (works.items.empty()) return false;
  for (const Backoff backoff;; backoff.pause()) {
    if (const auto dropped = was_dropped(works)) return *dropped;
    const Lock lock(mutex_);
    const Timeline* failed = works.failed();
    if (failed != nullptr && failed->blocked_streams > 0 &&
        RunningClock::now() > failed->failed_at + kUnblockTime) {
      throw Error(*failed->failure);
    }
  }
}

bool WorkTracker::query(anynpu_stream* stream, anynpu_event* event) {
  Lock lock(mutex_, std::defer_lock);
  if (!plugin_.has(ANYNPU_HOST_MEMORY)) lock.lock();
  return query_locked(stream, event);
}

bool WorkTracker::query_locked(anynpu_stream* stream, anynpu_event* event) {
  int32_t done = 0;
  try {
    plugin_.check(event != nullptr ? plugin_.runtime.event_query(event, &done)
                                   : plugin_.runtime.stream_query(stream, &done));
  } catch (const Error& error) {
    suspect(stream, error);
    throw;
  }
  return done != 0;
}

void WorkTracker::wait_in_plugin(anynpu_stream* stream,
                                 const std::function<anynpu_status()>& wait) {
  try {
    plugin_.check(wait());
  } catch (const Error& error) {
    {
      const Lock lock(mutex_);
      suspect(stream, error);
    }
    wait();  // the caller is about to free the work's buffers, so a wait that can succeed must
    throw;
  }
}

void WorkTracker::suspect(anynpu_stream* stream, const Error& error) {
  for (const auto& timeline : timelines_) {
    const auto work = std::ranges::find_if(timeline->pending, [&](const Timeline::Work& pending) {
      return stream == nullptr || pending.stream == stream;
    });
    if (work == timeline->pending.end() || timeline->problem) continue;
    timeline->problem.emplace(error.status(), std::format("{}: {}", work->name, error.what()));
    problem_found_.notify_one();
  }
}

// ---- Memory ----

void WorkTracker::lose(const void* data, size_t bytes, const Error& cause) {
  const Lock lock(mutex_);
  lost_.add({data, bytes}, std::make_shared<Error>(cause));
}

void WorkTracker::reuse(const void* data, size_t bytes) {
  const Lock lock(mutex_);
  lost_.remove({data, bytes});
}

void WorkTracker::forget(anynpu_stream* stream) {
  if (plugin_.has(ANYNPU_HOST_MEMORY)) return;
  const Lock lock(mutex_);
  streams_.erase(stream);
}

}  // namespace anynpu
