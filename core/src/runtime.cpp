#include "anynpu/runtime.h"

#include "anynpu/allocator.h"
#include "ops/known_answers.h"
#include "tracker/work_tracker.h"
#include "warn.h"

namespace anynpu {

Context Context::on_host() const {
  Context host = *this;
  host.plugin = &host_plugin();
  host.device = 0;
  host.stream = nullptr;
  return host;
}

int device_count(const Plugin& plugin) {
  int32_t count = 0;
  plugin.check(plugin.runtime.device_count(&count));
  return count;
}

anynpu_device_info device_info(const Plugin& plugin, int device) {
  const DeviceGuard guard(plugin, device);
  anynpu_device_info info{};
  plugin.check(plugin.runtime.device_info(&info));
  return info;
}

DeviceGuard::DeviceGuard(const Plugin& plugin, int device) : plugin_(plugin) {
  int32_t current = -1;
  plugin.check(plugin.runtime.get_device(&current));
  if (current == device) return;
  plugin.check(plugin.runtime.set_device(device));
  restore_ = current;
}

DeviceGuard::~DeviceGuard() {
  if (restore_ < 0) return;
  warn_on_failure([&] { plugin_.check(plugin_.runtime.set_device(restore_)); });
}

Stream::Stream(const Plugin& plugin, int device, bool high_priority)
    : plugin_(plugin), device_(device) {
  const DeviceGuard guard(plugin, device);
  check_known_answers(plugin, device);  // a wrong device fails here, before a job builds on it
  plugin.check(plugin.runtime.stream_create(high_priority ? 1 : 0, &handle_));
}

Stream::~Stream() {
  // A stream that failed work still blocks is left behind: the SDK would wait for it for ever.
  warn_on_failure([&] {
    const DeviceGuard guard(plugin_, device_);
    WorkTracker& tracker = WorkTracker::of(plugin_, device_);
    tracker.wait_for_end(tracker.dependencies_of(handle_));
    warn_on_failure([&] { drain(context()); });
    warn_on_failure([&] { Allocator::of(plugin_, device_).release_stream(handle_); });
    tracker.forget(handle_);
    plugin_.check(plugin_.runtime.stream_destroy(handle_));
  });
}

Event::Event(const Plugin& plugin, int device, bool timing)
    : plugin_(plugin),
      device_(device),
      tracker_(WorkTracker::of(plugin, device)),
      recorded_after_(std::make_unique<Dependencies>()) {
  const DeviceGuard guard(plugin, device);
  plugin.check(plugin.runtime.event_create(timing ? 1 : 0, &handle_));
}

Event::~Event() {
  warn_on_failure([&] {
    const DeviceGuard guard(plugin_, device_);
    plugin_.check(plugin_.runtime.event_destroy(handle_));
  });
}

void Event::record(anynpu_stream* stream) {
  const DeviceGuard guard(plugin_, device_);
  tracker_.record(handle_, stream, *recorded_after_);
}

void Event::block(anynpu_stream* stream) const {
  const DeviceGuard guard(plugin_, device_);
  tracker_.block(stream, handle_, *recorded_after_);
}

void Event::block(const Context& waiter) const {
  if (waiter.device == device_) return block(waiter.stream);
  {
    // A tracker follows one device, so communication must end before another device builds on it.
    const DeviceGuard guard(plugin_, device_);
    tracker_.wait_for_success(tracker_.copy_of(*recorded_after_));
  }
  const DeviceGuard guard(waiter);
  WorkTracker::of(waiter).block(waiter.stream, handle_, {});
}

bool Event::done() const {
  const DeviceGuard guard(plugin_, device_);
  return tracker_.have_succeeded(tracker_.copy_of(*recorded_after_)) &&
         tracker_.query(nullptr, handle_);
}

void Event::synchronize() const {
  const DeviceGuard guard(plugin_, device_);
  tracker_.wait_for_success(tracker_.copy_of(*recorded_after_));
  tracker_.wait_in_plugin(nullptr, [&] { return plugin_.runtime.event_synchronize(handle_); });
}

bool Event::has_passed() const {
  const DeviceGuard guard(plugin_, device_);
  const auto dropped = tracker_.was_dropped(tracker_.copy_of(*recorded_after_));
  return dropped && (*dropped || tracker_.query(nullptr, handle_));
}

void Event::drain() const {
  const DeviceGuard guard(plugin_, device_);
  if (tracker_.wait_for_end(tracker_.copy_of(*recorded_after_))) return;
  tracker_.wait_in_plugin(nullptr, [&] { return plugin_.runtime.event_synchronize(handle_); });
}

float Event::elapsed_ms(const Event& end) const {
  const DeviceGuard guard(plugin_, device_);
  for (const Event* event : {this, &end}) {
    static_cast<void>(tracker_.have_succeeded(tracker_.copy_of(*event->recorded_after_)));
  }
  float elapsed = 0;
  plugin_.check(plugin_.runtime.event_elapsed_ms(handle_, end.handle_, &elapsed));
  return elapsed;
}

void synchronize(const Context& context) {
  const DeviceGuard guard(context);
  WorkTracker& tracker = WorkTracker::of(context);
  tracker.wait_for_success(tracker.dependencies_of(context.stream));
  tracker.wait_in_plugin(
      context.stream, [&] { return context.plugin->runtime.stream_synchronize(context.stream); });
}

bool is_idle(const Context& context) {
  const DeviceGuard guard(context);
  WorkTracker& tracker = WorkTracker::of(context);
  return tracker.have_succeeded(tracker.dependencies_of(context.stream)) &&
         tracker.query(context.stream, nullptr);
}

void synchronize_device(const Plugin& plugin, int device) {
  const DeviceGuard guard(plugin, device);
  WorkTracker& tracker = WorkTracker::of(plugin, device);
  tracker.wait_for_success(tracker.dependencies_of_device());
  tracker.wait_in_plugin(nullptr, [&] { return plugin.runtime.device_synchronize(); });
}

void drain(const Context& context) {
  const DeviceGuard guard(context);
  WorkTracker& tracker = WorkTracker::of(context);
  tracker.wait_for_end(tracker.dependencies_of(context.stream));
  tracker.wait_in_plugin(
      context.stream, [&] { return context.plugin->runtime.stream_synchronize(context.stream); });
}

void drain_device(const Plugin& plugin, int device) {
  const DeviceGuard guard(plugin, device);
  WorkTracker& tracker = WorkTracker::of(plugin, device);
  tracker.wait_for_end(tracker.dependencies_of_device());
  tracker.wait_in_plugin(nullptr, [&] { return plugin.runtime.device_synchronize(); });
}

void wait_for(const Context& context, anynpu_stream* other) {
  if (other == context.stream || context.plugin->has(ANYNPU_HOST_MEMORY)) return;
  Event event(*context.plugin, context.device);
  event.record(other);
  event.block(context.stream);
}

void set_bytes(const Context& context, void* to, uint8_t value, size_t bytes) {
  if (bytes == 0) return;
  const DeviceGuard guard(context);
  WorkTracker::Launch launch(context);
  launch.writes(to, bytes);
  context.plugin->check(context.plugin->runtime.set_bytes(to, value, bytes, context.stream));
}

void copy_bytes(const Context& context, void* to, const void* from, size_t bytes,
                anynpu_copy_kind kind) {
  if (bytes == 0 || to == from) return;
  const DeviceGuard guard(context);
  WorkTracker::Launch launch(context);
  if (kind != ANYNPU_DEVICE_TO_DEVICE) {
    // With pageable memory an SDK waits for the stream, and nothing could end that wait.
    WorkTracker& tracker = WorkTracker::of(context);
    const Dependencies pending = tracker.dependencies_of(context.stream);
    const void* host = kind == ANYNPU_HOST_TO_DEVICE ? from : to;
    if (!pending.items.empty() &&
        !Allocator::pinned(*context.plugin, context.device).contains(host)) {
      tracker.wait_for_success(pending);
    }
  }
  if (kind != ANYNPU_HOST_TO_DEVICE) launch.reads(from, bytes);
  kind == ANYNPU_DEVICE_TO_HOST ? launch.writes_host_memory() : launch.writes(to, bytes);
  context.plugin->check(context.plugin->runtime.copy(to, from, bytes, kind, context.stream));
}

}  // namespace anynpu
