// libcnrt.so
#include <algorithm>
#include <array>
#include <map>

#include "sim_cambricon/neuware.h"
#include "sim_engine/memory.h"

namespace {

using sim::at;
using sim::Fault;
using sim::require;

enum Code : int {
  kSuccess = 0,
  kNotReady = 1,
  kNoDevice = 100004,
  kDeviceInvalid = 100005,
  kArgsInvalid = 100006,
  kInvalidHandle = 100014,
  kNoMemory = 100100,
  kWrongDevice = 632006,
  kBadDirection = 632013,
  kBusy = 632014,
  kDriverCallFailed = 632015,
};

constexpr unsigned kNoSoftwareTime = 2;
constexpr unsigned kNoTiming = 4;
constexpr int kLeastUrgent = 7;

auto& queues = *new sim::Handles<sim::Stream>("queue");
auto& notifiers = *new sim::Handles<sim::Event>("notifier");
thread_local int last_error = kSuccess;

int code_of(Fault fault) {
  switch (fault) {
    case Fault::kInvalidArgument:
    case Fault::kNullPointer:
      return kArgsInvalid;
    case Fault::kBadHandle:
      return kInvalidHandle;
    case Fault::kNoSuchDevice:
      return kDeviceInvalid;
    case Fault::kWrongDevice:
      return kWrongDevice;
    case Fault::kWrongDirection:
      return kBadDirection;
    case Fault::kOutOfMemory:
      return kNoMemory;
    default:
      return kDriverCallFailed;
  }
}

template <typename Body>
int api(std::string_view name, const Body& body) {
  neuware::device();
  const int code = sim::call(name, code_of, body);
  if (code != kSuccess) last_error = code;
  return code;
}

int readiness(bool done) {
  if (done) return kSuccess;
  return neuware::toolkit() == 3 ? kBusy : kNotReady;
}

std::shared_ptr<sim::Event> notifier_of(const void* handle) {
  auto notifier = notifiers.get(handle);
  sim::require_current(notifier->device(), "the notifier");
  return notifier;
}

sim::Direction direction_of(int direction, const void* to, const void* from) {
  using enum sim::Direction;
  constexpr std::array kDirections{kHostToDevice, kDeviceToDevice, kDeviceToHost, kHostToHost,
                                   kDeviceToDevice};
  require(direction >= 0 && direction <= 5, "unknown direction", Fault::kWrongDirection);
  if (direction < 5) return kDirections.at(direction);
  const bool to_device = sim::space_of(to) == sim::Space::kDevice;
  if (sim::space_of(from) == sim::Space::kDevice)
    return to_device ? kDeviceToDevice : kDeviceToHost;
  return to_device ? kHostToDevice : kHostToHost;
}

sim::Copy checked_copy(void* to, const void* from, size_t bytes, int direction) {
  require(bytes > 0, "cannot copy 0 bytes");
  return {to, from, bytes, direction_of(direction, to, from)};
}

int copy_later(std::string_view name, void* to, const void* from, size_t bytes, void* queue,
               int direction) {
  return api(name, [&] {
    require(direction_of(direction, to, from) != sim::Direction::kHostToHost,
            "a queue cannot copy from host to host", Fault::kWrongDirection);
    neuware::queue_of(queue)->enqueue(checked_copy(to, from, bytes, direction));
  });
}

auto checked_fill(void* to, int value, size_t bytes) {
  require(bytes > 0, "cannot set 0 bytes");
  return [buffer = sim::device_buffer(to, bytes), value] {
    std::fill_n(buffer.data, buffer.size, static_cast<std::byte>(value));
  };
}

void create_notifier(void** notifier, unsigned flags) {
  require(flags == 0 || flags == kNoSoftwareTime || flags == kNoTiming, "unknown notifier flags");
  require(notifiers.size() < size_t(sim::number_setting("notifiers", 1024)),
          "the device has no more notifiers", Fault::kOutOfMemory);
  void*& result = at(notifier);
  result = notifiers.add(std::make_shared<sim::Event>(neuware::device(), flags));
}

void create_queue(void** queue) {
  void*& result = at(queue);
  result = queues.add(std::make_shared<sim::Stream>(neuware::device()));
}

float milliseconds_between(void* start, void* end, unsigned refused_flags) {
  const auto first = notifier_of(start);
  const auto second = notifier_of(end);
  require(((first->flags() | second->flags()) & refused_flags) == 0, "a notifier keeps no time");
  return float(first->milliseconds_until(*second));
}

}  // namespace

namespace neuware {

const Chip& chip() {
  static constexpr std::array kChips{Chip{"MLU370", 3, 0, false}, Chip{"MLU570", 5, 2, true},
                                     Chip{"MLU590", 5, 0, true}};
  const std::string name = sim::text_setting("chip", "MLU590");
  const auto* found = std::ranges::find(kChips, name, &Chip::name);
  if (found == kChips.end()) sim::refuse(Fault::kNoSuchDevice, "no chip is called {}", name);
  return *found;
}

int device() {
  if (sim::current_device() < 0 && sim::device_count() > 0) sim::set_device(0);
  return sim::current_device();
}

std::shared_ptr<sim::Stream> queue_of(const void* queue) {
  using ByDevice = std::map<int, std::shared_ptr<sim::Stream>>;
  const auto special = reinterpret_cast<uintptr_t>(queue);
  if (special > 2) {
    auto stream = queues.get(queue);
    sim::require_current(stream->device(), "the queue");
    return stream;
  }
  static std::mutex mutex;
  static auto& of_process = *new ByDevice;
  thread_local ByDevice of_thread;
  const bool per_thread = special == 1 || (special == 0 && toolkit() == 3);
  const std::scoped_lock lock(mutex);
  auto& stream = (per_thread ? of_thread : of_process)[device()];
  if (!stream) stream = std::make_shared<sim::Stream>(device());
  return stream;
}

}  // namespace neuware

extern "C" {

int cnrtGetLibVersion(int* major, int* minor, int* patch) {
  return api(__func__, [&] {
    const auto version = int(sim::number_setting("cnrt_major", neuware::toolkit() + 3));
    neuware::write_version(major, minor, patch, version, 2);
  });
}

const char* cnrtGetErrorStr(int code) {
  switch (code) {
    case kSuccess:
      return "no error";
    case kNotReady:
    case kBusy:
      return "still running";
    case kNoDevice:
      return "no MLU was found";
    case kDeviceInvalid:
      return "no such MLU";
    case kArgsInvalid:
      return "invalid argument";
    case kInvalidHandle:
      return "invalid handle";
    case kNoMemory:
      return "out of device memory";
    case kWrongDevice:
      return "the resource belongs to another device";
    case kBadDirection:
      return "invalid copy direction";
    case kDriverCallFailed:
      return "a driver call failed";
    default:
      return "unknown error";
  }
}

int cnrtGetLastError() { return std::exchange(last_error, kSuccess); }

int cnrtGetDeviceCount(unsigned* count) {
  return api(__func__, [&] { at(count) = sim::device_count(); });
}

int cnrtSetDevice(int device) {
  return api(__func__, [&] {
    require(device >= 0, "a device is negative", Fault::kNoSuchDevice);
    sim::set_device(device);
  });
}

int cnrtGetDevice(int* device) {
  return api(__func__, [&] { at(device) = sim::required_device(); });
}

int cnrtSyncDevice() {
  return api(__func__, [] { sim::synchronize_device(neuware::device()); });
}

int cnrtDeviceGetAttribute(int* value, int attribute, int device) {
  return api(__func__, [&] {
    require(device >= 0 && device < sim::device_count(), "no such device", Fault::kNoSuchDevice);
    const neuware::Chip& chip = neuware::chip();
    const std::map<int, int> attributes{{1, chip.major},
                                        {2, chip.minor},
                                        {7, chip.bfloat16_and_tf32},
                                        {8, chip.bfloat16_and_tf32},
                                        {0x102, int(sim::number_setting("notifiers", 1024))}};
    require(attributes.contains(attribute), "unknown attribute");
    at(value) = attributes.at(attribute);
  });
}

int cnrtMemGetInfo(size_t* free, size_t* total) {
  return api(__func__, [&] {
    at(free) = sim::free_bytes(neuware::device());
    at(total) = sim::total_bytes();
  });
}

int cnrtMalloc(void** data, size_t bytes) {
  return api(__func__, [&] { at(data) = sim::allocate(sim::Space::kDevice, bytes); });
}

int cnrtFree(void* data) {
  return api(__func__, [&] {
    if (data != nullptr) sim::release(sim::Space::kDevice, data);
  });
}

int cnrtHostMalloc(void** data, size_t bytes) {
  return api(__func__, [&] { at(data) = sim::allocate(sim::Space::kPinned, bytes); });
}

int cnrtFreeHost(void* data) {
  return api(__func__, [&] { sim::release(sim::Space::kPinned, data); });
}

int cnrtMemcpy(void* to, void* from, size_t bytes, int direction) {
  return api(__func__, [&] { checked_copy(to, from, bytes, direction)(); });
}

int cnrtMemcpyAsync(void* to, void* from, size_t bytes, void* queue, int direction) {
  return copy_later(__func__, to, from, bytes, queue, direction);
}

int cnrtMemcpyAsync_V2(void* to, void* from, size_t bytes, void* queue, int direction) {
  return copy_later(__func__, to, from, bytes, queue, direction);
}

int cnrtMemcpyAsync_V3(void* to, void* from, size_t bytes, void* queue, int direction) {
  return copy_later(__func__, to, from, bytes, queue, direction);
}

int cnrtMemsetAsync(void* to, int value, size_t bytes, void* queue) {
  return api(__func__, [&] { neuware::queue_of(queue)->enqueue(checked_fill(to, value, bytes)); });
}

int cnrtQueueCreate(void** queue) {
  return api(__func__, [&] { create_queue(queue); });
}

int cnrtDeviceGetQueuePriorityRange(int* least, int* greatest) {
  return api(__func__, [&] {
    at(least) = kLeastUrgent;
    at(greatest) = 0;
  });
}

int cnrtQueueCreateWithPriority(void** queue, unsigned flags, int /*priority*/) {
  return api(__func__, [&] {
    require(flags == 0, "queue flags are reserved");
    create_queue(queue);
  });
}

int cnrtQueueDestroy(void* queue) {
  return api(__func__, [&] {
    sim::require_current(queues.get(queue)->device(), "the queue");
    queues.remove(queue);
  });
}

int cnrtQueueQuery(void* queue) {
  return api(__func__, [&] { return readiness(neuware::queue_of(queue)->idle()); });
}

int cnrtQueueSync(void* queue) {
  return api(__func__, [&] { neuware::queue_of(queue)->synchronize(); });
}

int cnrtQueueWaitNotifier(void* notifier, void* queue, unsigned flags) {
  return api(__func__, [&] {
    require(flags == 0, "unknown wait flags");
    // The notifier may be another device's: that is how two devices are ordered.
    neuware::queue_of(queue)->wait_for(notifiers.get(notifier)->mark());
  });
}

int cnrtNotifierCreate(void** notifier) {
  return api(__func__, [&] { create_notifier(notifier, 0); });
}

int cnrtNotifierCreateWithFlags(void** notifier, unsigned flags) {
  return api(__func__, [&] { create_notifier(notifier, flags); });
}

int cnrtNotifierDestroy(void* notifier) {
  return api(__func__, [&] {
    notifier_of(notifier);
    notifiers.remove(notifier);
  });
}

int cnrtPlaceNotifier(void* notifier, void* queue) {
  return api(__func__, [&] { notifier_of(notifier)->record(*neuware::queue_of(queue)); });
}

int cnrtQueryNotifier(void* notifier) {
  return api(__func__, [&] { return readiness(notifier_of(notifier)->done()); });
}

int cnrtWaitNotifier(void* notifier) {
  return api(__func__, [&] { notifier_of(notifier)->synchronize(); });
}

int cnrtNotifierElapsedTime(void* start, void* end, float* ms) {
  return api(__func__,
             [&] { at(ms) = milliseconds_between(start, end, kNoSoftwareTime | kNoTiming); });
}

}  // extern "C"
