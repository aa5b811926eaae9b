// Devices, memory, streams and events.
#include <cstdio>
#include <map>
#include <memory>
#include <mutex>

#include "anynpu/plugin_support.h"
#include "plugins/ascend/cleanup.h"
#include "plugins/ascend/device.h"
#include "plugins/ascend/tables.h"

struct anynpu_event {
  anynpu::ascend::aclrtEvent handle = nullptr;
  anynpu::ascend::Watch* watch = nullptr;
  std::mutex mutex;
  anynpu::ascend::Mark recorded;

  anynpu::ascend::Mark mark() {
    const std::lock_guard lock(mutex);
    return recorded;
  }
};

namespace anynpu::ascend {
namespace {

using support::guarded;

class PinnedBlocks {
 public:
  void add(const void* data, size_t bytes) {
    const std::lock_guard lock(mutex_);
    sizes_[address(data)] = bytes;
  }
  void remove(const void* data) {
    const std::lock_guard lock(mutex_);
    sizes_.erase(address(data));
  }
  bool contains(const void* data) {
    const std::lock_guard lock(mutex_);
    const auto block = sizes_.lower_bound(address(data));
    return block != sizes_.end() && address(data) - block->first < block->second;
  }

 private:
  static uintptr_t address(const void* data) { return reinterpret_cast<uintptr_t>(data); }

  std::mutex mutex_;
  std::map<uintptr_t, size_t, std::greater<>> sizes_;
};

PinnedBlocks& pinned_blocks() {
  static auto* const blocks = new PinnedBlocks;
  return *blocks;
}

void device_count(int32_t* count) { *count = cann().device_count; }

void device_info(anynpu_device_info* info) {
  std::snprintf(info->name, sizeof(info->name), "%s", cann().soc.c_str());
  call_acl(cann().acl.aclrtGetMemInfo, ACL_HBM_MEM, &info->free_bytes, &info->total_bytes);
}

void set_device(int32_t device) { Device::at(device).make_current(); }
void get_device(int32_t* device) { *device = Device::current_index(); }
void device_synchronize() { Device::current().watch.synchronize_device(); }

void device_alloc(size_t bytes, void** data) {
  call_acl(cann().acl.aclrtMalloc, data, bytes, ACL_MEM_MALLOC_HUGE_FIRST);
}
void device_free(void* data, size_t /*bytes*/) { call_acl(cann().acl.aclrtFree, data); }

void pinned_alloc(size_t bytes, void** data) {
  call_acl(cann().acl.aclrtMallocHost, data, bytes);
  pinned_blocks().add(*data, bytes);
}
void pinned_free(void* data, size_t /*bytes*/) {
  pinned_blocks().remove(data);
  call_acl(cann().acl.aclrtFreeHost, data);
}

void copy(void* to, const void* from, size_t bytes, anynpu_copy_kind kind, anynpu_stream* stream) {
  aclrtMemcpyKind direction = ACL_MEMCPY_DEVICE_TO_DEVICE;
  if (kind != ANYNPU_DEVICE_TO_DEVICE) {
    const bool upload = kind == ANYNPU_HOST_TO_DEVICE;
    direction = upload ? ACL_MEMCPY_HOST_TO_DEVICE : ACL_MEMCPY_DEVICE_TO_HOST;
    // With pageable memory the call waits for the stream and has no timeout, so we wait first.
    if (!pinned_blocks().contains(upload ? from : to)) {
      Watch& watch = Device::current().watch;
      if (watch.has_pending_work()) watch.synchronize(stream);
    }
  }
  call_acl(cann().acl.aclrtMemcpyAsync, to, bytes, from, bytes, direction, stream);
}

void set_bytes(void* to, uint8_t value, size_t bytes, anynpu_stream* stream) {
  call_acl(cann().acl.aclrtMemsetAsync, to, bytes, value, bytes, stream);
}

// The training chips have no stream priorities.
void stream_create(int32_t /*high_priority*/, anynpu_stream** stream) {
  aclrtStream handle = nullptr;
  call_acl(cann().acl.aclrtCreateStream, &handle);
  try {
    // By default later work would run on after a fault, and read its garbage. The mode spreads to
    // the whole context, so it is the owner's to set.
    if (cann().is_owner) call_acl(cann().acl.aclrtSetStreamFailureMode, handle, kStopOnFailure);
  } catch (const Error&) {
    support::catch_errors([&] { call_acl(cann().acl.aclrtDestroyStream, handle); });
    throw;
  }
  *stream = static_cast<anynpu_stream*>(handle);
}

bool is_idle(anynpu_stream* stream) { return Device::current().watch.query(stream); }

void stream_synchronize(anynpu_stream* stream) { Device::current().watch.synchronize(stream); }

void stream_destroy(anynpu_stream* stream) {
  Cleanup cleanup;
  const bool waited = cleanup.run([&] {
    if (!is_idle(stream)) stream_synchronize(stream);
  });
  // The SDK would wait without a timeout for a stream that a failed collective still blocks.
  if (waited || is_idle(stream)) {
    cleanup.run([&] { Device::current().watch.forget(stream); });
    cleanup.run([&] { call_acl(cann().acl.aclrtDestroyStream, stream); });
  }
  cleanup.finish();
}

void stream_query(anynpu_stream* stream, int32_t* done) { *done = is_idle(stream) ? 1 : 0; }

void stream_wait_event(anynpu_stream* stream, anynpu_event* event) {
  const Mark mark = event->mark();
  if (mark.tick == 0) return;
  Watch& watch = Device::current().watch;
  if (&watch == event->watch) {
    watch.block(stream, event->handle, mark);
  } else if (!event->watch->was_dropped(mark)) {
    call_acl(cann().acl.aclrtStreamWaitEvent, stream, event->handle);
  }
}

void event_create(int32_t timing, anynpu_event** event) {
  auto created = std::make_unique<anynpu_event>();
  created->watch = &Device::current().watch;
  call_acl(cann().acl.aclrtCreateEventExWithFlag, &created->handle,
           kEventSync | (timing != 0 ? kEventTimeLine : 0));
  *event = created.release();
}

void event_destroy(anynpu_event* event) {
  const std::unique_ptr<anynpu_event> owned(event);
  call_acl(cann().acl.aclrtDestroyEvent, event->handle);
}

void event_record(anynpu_event* event, anynpu_stream* stream) {
  const Mark mark = event->watch->mark(stream);
  call_acl(cann().acl.aclrtRecordEvent, event->handle, stream);
  const std::lock_guard lock(event->mutex);
  event->recorded = mark;
}

void event_query(anynpu_event* event, int32_t* done) {
  *done = event->watch->query(event->handle, event->mark()) ? 1 : 0;
}

void event_synchronize(anynpu_event* event) {
  const Mark mark = event->mark();
  if (mark.tick != 0) event->watch->synchronize(event->handle, mark);
}

void event_elapsed_ms(anynpu_event* start, anynpu_event* end, float* ms) {
  call_acl(cann().acl.aclrtEventElapsedTime, ms, start->handle, end->handle);
}

}  // namespace

const anynpu_runtime_table kRuntimeTable{
    .size = sizeof(anynpu_runtime_table),
    .device_count = guarded<device_count>,
    .device_info = guarded<device_info>,
    .set_device = guarded<set_device>,
    .get_device = guarded<get_device>,
    .device_synchronize = guarded<device_synchronize>,
    .device_alloc = guarded<device_alloc>,
    .device_free = guarded<device_free>,
    .pinned_alloc = guarded<pinned_alloc>,
    .pinned_free = guarded<pinned_free>,
    .copy = guarded<copy>,
    .set_bytes = guarded<set_bytes>,
    .stream_create = guarded<stream_create>,
    .stream_destroy = guarded<stream_destroy>,
    .stream_query = guarded<stream_query>,
    .stream_synchronize = guarded<stream_synchronize>,
    .stream_wait_event = guarded<stream_wait_event>,
    .event_create = guarded<event_create>,
    .event_destroy = guarded<event_destroy>,
    .event_record = guarded<event_record>,
    .event_query = guarded<event_query>,
    .event_synchronize = guarded<event_synchronize>,
    .event_elapsed_ms = guarded<event_elapsed_ms>,
};

}  // namespace anynpu::ascend
