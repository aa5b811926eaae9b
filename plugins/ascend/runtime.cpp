// Devices, memory, streams and events.
#include <cstdio>

#include "anynpu/plugin_support.h"
#include "plugins/ascend/device.h"
#include "plugins/ascend/tables.h"

namespace anynpu::ascend {
namespace {

using support::guarded;

constexpr int32_t kNoTimeout = -1;

void device_count(int32_t* count) { *count = cann().device_count; }

void device_info(anynpu_device_info* info) {
  std::snprintf(info->name, sizeof(info->name), "%s", cann().soc.c_str());
  call_acl(cann().acl.aclrtGetMemInfo, ACL_HBM_MEM, &info->free_bytes, &info->total_bytes);
}

void set_device(int32_t device) { Device::at(device).make_current(); }
void get_device(int32_t* device) { *device = Device::current_index(); }
void device_synchronize() { call_acl(cann().acl.aclrtSynchronizeDeviceWithTimeout, kNoTimeout); }

void device_alloc(size_t bytes, void** data) {
  call_acl(cann().acl.aclrtMalloc, data, bytes, ACL_MEM_MALLOC_HUGE_FIRST);
}
void device_free(void* data, size_t /*bytes*/) { call_acl(cann().acl.aclrtFree, data); }

void pinned_alloc(size_t bytes, void** data) { call_acl(cann().acl.aclrtMallocHost, data, bytes); }
void pinned_free(void* data, size_t /*bytes*/) { call_acl(cann().acl.aclrtFreeHost, data); }

void copy(void* to, const void* from, size_t bytes, anynpu_copy_kind kind, anynpu_stream* stream) {
  const aclrtMemcpyKind direction = kind == ANYNPU_HOST_TO_DEVICE   ? ACL_MEMCPY_HOST_TO_DEVICE
                                    : kind == ANYNPU_DEVICE_TO_HOST ? ACL_MEMCPY_DEVICE_TO_HOST
                                                                    : ACL_MEMCPY_DEVICE_TO_DEVICE;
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

void stream_destroy(anynpu_stream* stream) { call_acl(cann().acl.aclrtDestroyStream, stream); }

void stream_query(anynpu_stream* stream, int32_t* done) {
  aclrtStreamStatus status = 0;
  call_acl(cann().acl.aclrtStreamQuery, stream, &status);
  *done = status == ACL_STREAM_STATUS_COMPLETE ? 1 : 0;
}

void stream_synchronize(anynpu_stream* stream) {
  call_acl(cann().acl.aclrtSynchronizeStreamWithTimeout, stream, kNoTimeout);
}

void stream_wait_event(anynpu_stream* stream, anynpu_event* event) {
  call_acl(cann().acl.aclrtStreamWaitEvent, stream, event);
}

void stream_abort(anynpu_stream* stream) {
  if (!cann().chip.aborts_streams) fail(ANYNPU_UNSUPPORTED, "this chip can't abort a stream");
  call_acl(cann().acl.aclrtStreamAbort, stream);
}

void event_create(int32_t timing, anynpu_event** event) {
  aclrtEvent handle = nullptr;
  call_acl(cann().acl.aclrtCreateEventExWithFlag, &handle,
           kEventSync | (timing != 0 ? kEventTimeLine : 0));
  *event = static_cast<anynpu_event*>(handle);
}

void event_destroy(anynpu_event* event) { call_acl(cann().acl.aclrtDestroyEvent, event); }

void event_record(anynpu_event* event, anynpu_stream* stream) {
  call_acl(cann().acl.aclrtRecordEvent, event, stream);
}

void event_query(anynpu_event* event, int32_t* done) {
  aclrtEventRecordedStatus status = 0;
  call_acl(cann().acl.aclrtQueryEventStatus, event, &status);
  *done = status == ACL_EVENT_RECORDED_STATUS_COMPLETE ? 1 : 0;
}

void event_synchronize(anynpu_event* event) {
  call_acl(cann().acl.aclrtSynchronizeEventWithTimeout, event, kNoTimeout);
}

void event_elapsed_ms(anynpu_event* start, anynpu_event* end, float* ms) {
  call_acl(cann().acl.aclrtEventElapsedTime, ms, start, end);
}

// A gate is a notify. The group's deadline ends a wait for it, by aborting the stream.
void gate_create(anynpu_gate** gate) {
  const Acl& acl = cann().acl;
  if (!cann().chip.aborts_streams || !acl.aclrtCreateNotify || !acl.aclrtDestroyNotify ||
      !acl.aclrtRecordNotify || !acl.aclrtWaitAndResetNotify) {
    fail(ANYNPU_UNSUPPORTED, "this chip or release of CANN has no notifies");
  }
  constexpr uint64_t kForTheHost = 0;
  aclrtNotify handle = nullptr;
  call_acl(acl.aclrtCreateNotify, &handle, kForTheHost);
  *gate = static_cast<anynpu_gate*>(handle);
}

void gate_destroy(anynpu_gate* gate) { call_acl(cann().acl.aclrtDestroyNotify, gate); }

void gate_wait(anynpu_gate* gate, anynpu_stream* stream) {
  constexpr uint32_t kForEver = 0;
  call_acl(cann().acl.aclrtWaitAndResetNotify, gate, stream, kForEver);
}

void gate_open(anynpu_gate* gate, anynpu_stream* stream) {
  call_acl(cann().acl.aclrtRecordNotify, gate, stream);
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
    .stream_abort = guarded<stream_abort>,
    .gate_create = guarded<gate_create>,
    .gate_destroy = guarded<gate_destroy>,
    .gate_wait = guarded<gate_wait>,
    .gate_open = guarded<gate_open>,
};

}  // namespace anynpu::ascend
