#include "anynpu/runtime.h"

#include "anynpu/allocator.h"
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
  plugin.check(plugin.runtime.stream_create(high_priority ? 1 : 0, &handle_));
}

Stream::~Stream() {
  warn_on_failure([&] { synchronize(context()); });
  warn_on_failure([&] { Allocator::of(plugin_, device_).release_stream(handle_); });
  warn_on_failure([&] {
    const DeviceGuard guard(plugin_, device_);
    plugin_.check(plugin_.runtime.stream_destroy(handle_));
  });
}

Event::Event(const Plugin& plugin, int device, bool timing) : plugin_(plugin), device_(device) {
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
  plugin_.check(plugin_.runtime.event_record(handle_, stream));
}

void Event::block(anynpu_stream* stream) const {
  block(Context{.plugin = &plugin_, .device = device_, .stream = stream});
}

void Event::block(const Context& waiter) const {
  const DeviceGuard guard(waiter);
  plugin_.check(plugin_.runtime.stream_wait_event(waiter.stream, handle_));
}

bool Event::done() const {
  const DeviceGuard guard(plugin_, device_);
  int32_t done = 0;
  plugin_.check(plugin_.runtime.event_query(handle_, &done));
  return done != 0;
}

void Event::synchronize() const {
  const DeviceGuard guard(plugin_, device_);
  plugin_.check(plugin_.runtime.event_synchronize(handle_));
}

float Event::elapsed_ms(const Event& end) const {
  const DeviceGuard guard(plugin_, device_);
  float elapsed = 0;
  plugin_.check(plugin_.runtime.event_elapsed_ms(handle_, end.handle_, &elapsed));
  return elapsed;
}

void synchronize(const Context& context) {
  const DeviceGuard guard(context);
  context.plugin->check(context.plugin->runtime.stream_synchronize(context.stream));
}

bool is_idle(const Context& context) {
  const DeviceGuard guard(context);
  int32_t done = 0;
  context.plugin->check(context.plugin->runtime.stream_query(context.stream, &done));
  return done != 0;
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
  context.plugin->check(context.plugin->runtime.set_bytes(to, value, bytes, context.stream));
}

void copy_bytes(const Context& context, void* to, const void* from, size_t bytes,
                anynpu_copy_kind kind) {
  if (bytes == 0 || to == from) return;
  const DeviceGuard guard(context);
  context.plugin->check(context.plugin->runtime.copy(to, from, bytes, kind, context.stream));
}

}  // namespace anynpu
