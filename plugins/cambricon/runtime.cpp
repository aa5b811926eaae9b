// Devices, memory, queues and notifiers, on CNRT.
#include "plugins/cambricon/sdk/sdk.h"
#include "plugins/cambricon/tables.h"

namespace anynpu::cambricon {
namespace {

using support::guarded;

void device_count(int32_t* count) {
  unsigned devices = 0;
  call(&Cnrt::cnrtGetDeviceCount, &devices);
  *count = static_cast<int32_t>(devices);
}

// The product's name is only in a struct whose layout changes between releases.
void device_info(anynpu_device_info* info) {
  const int device = current_device();
  *info = {};
  std::format_to_n(info->name, sizeof info->name - 1, "MLU (compute capability {}.{})",
                   device_attribute(cnrtAttrComputeCapabilityMajor, device),
                   device_attribute(cnrtAttrComputeCapabilityMinor, device));
  call(&Cnrt::cnrtMemGetInfo, &info->free_bytes, &info->total_bytes);
}

void set_device(int32_t device) { call(&Cnrt::cnrtSetDevice, device); }
void get_device(int32_t* device) { *device = current_device(); }

void device_synchronize() { call(&Cnrt::cnrtSyncDevice); }
void stream_synchronize(cnrtQueue_t queue) { call(&Cnrt::cnrtQueueSync, queue); }
void event_synchronize(cnrtNotifier_t notifier) { call(&Cnrt::cnrtWaitNotifier, notifier); }

void device_alloc(size_t bytes, void** data) { call(&Cnrt::cnrtMalloc, data, bytes); }
void device_free(void* data, size_t /*bytes*/) { call(&Cnrt::cnrtFree, data); }
void pinned_alloc(size_t bytes, void** data) { call(&Cnrt::cnrtHostMalloc, data, bytes); }
void pinned_free(void* data, size_t /*bytes*/) { call(&Cnrt::cnrtFreeHost, data); }

void copy(void* to, const void* from, size_t bytes, anynpu_copy_kind kind, cnrtQueue_t queue) {
  constexpr std::array kDirections{cnrtMemcpyHostToDev, cnrtMemcpyDevToHost, cnrtMemcpyDevToDev};
  if (static_cast<size_t>(kind) >= kDirections.size()) {
    fail(ANYNPU_UNSUPPORTED, "unknown kind of copy {}", static_cast<int>(kind));
  }
  call(&Cnrt::cnrtMemcpyAsync_V3, to, const_cast<void*>(from), bytes, queue, kDirections[kind]);
}

void set_bytes(void* to, uint8_t value, size_t bytes, cnrtQueue_t queue) {
  call(&Cnrt::cnrtMemsetAsync, to, value, bytes, queue);
}

void stream_create(int32_t high_priority, cnrtQueue_t* queue) {
  if (high_priority == 0) return call(&Cnrt::cnrtQueueCreate, queue);
  int least = 0;
  int greatest = 0;
  call(&Cnrt::cnrtDeviceGetQueuePriorityRange, &least, &greatest);
  call(&Cnrt::cnrtQueueCreateWithPriority, queue, 0U, greatest);
}

void stream_destroy(cnrtQueue_t queue) { call(&Cnrt::cnrtQueueDestroy, queue); }

void stream_query(cnrtQueue_t queue, int32_t* done) {
  *done = is_done(&Cnrt::cnrtQueueQuery, queue) ? 1 : 0;
}

void stream_wait_event(cnrtQueue_t queue, cnrtNotifier_t notifier) {
  call(&Cnrt::cnrtQueueWaitNotifier, notifier, queue, 0U);
}

void event_create(int32_t timing, cnrtNotifier_t* notifier) {
  call(&Cnrt::cnrtNotifierCreateWithFlags, notifier,
       timing != 0 ? CNRT_NOTIFIER_DEFAULT : CNRT_NOTIFIER_DISABLE_TIMING_ALL);
}

void event_destroy(cnrtNotifier_t notifier) { call(&Cnrt::cnrtNotifierDestroy, notifier); }

void event_record(cnrtNotifier_t notifier, cnrtQueue_t queue) {
  call(&Cnrt::cnrtPlaceNotifier, notifier, queue);
}

void event_query(cnrtNotifier_t notifier, int32_t* done) {
  *done = is_done(&Cnrt::cnrtQueryNotifier, notifier) ? 1 : 0;
}

void event_elapsed_ms(cnrtNotifier_t start, cnrtNotifier_t end, float* ms) {
  call(&Cnrt::cnrtNotifierElapsedTime, start, end, ms);
}

}  // namespace

const anynpu_runtime_table kRuntimeTable{.size = sizeof(anynpu_runtime_table),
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
                                         .event_elapsed_ms = guarded<event_elapsed_ms>};

}  // namespace anynpu::cambricon
