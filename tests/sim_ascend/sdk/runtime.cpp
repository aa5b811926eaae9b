// The runtime: libascendcl.so in CANN 8, libacl_rt.so in CANN 9.
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <list>
#include <map>
#include <thread>

#include "sim_ascend/sdk/state.h"

namespace sim::cann {
namespace {

constexpr int kUninitialised = 100001;
constexpr int kRepeatedInit = 100002;
constexpr int kInvalidFile = 100003;
constexpr int kStreamTimeout = 507046;
constexpr int kEventTimeout = 507047;
constexpr unsigned kEventSync = 1;
constexpr unsigned kEventProgress = 2;
constexpr unsigned kEventTimeLine = 8;

struct Devices {
  std::mutex mutex;
  std::list<Context> contexts;
  std::map<int, Context*> defaults;
  std::map<int, int> references;
};

Devices& devices() {
  static auto* const instance = new Devices;
  return *instance;
}

// One record of an event. If its stream is aborted first, it never completes.
struct Record {
  Mark mark;
  std::shared_ptr<std::atomic<bool>> ran = std::make_shared<std::atomic<bool>>(true);
};

struct AclEvent {
  AclEvent(int device, unsigned flags) : timer(device, flags) {}

  Record latest() {
    const std::scoped_lock lock(mutex);
    return record;
  }

  Event timer;
  std::mutex mutex;
  Record record;
};

Handles<AclEvent>& events() {
  static auto* const instance = new Handles<AclEvent>("event");
  return *instance;
}

template <typename Body>
int runtime_call(std::string_view name, const Body& body) {
  return init_count == 0 ? kUninitialised : call(name, runtime_code, body);
}

// Returns the code without a line on stderr: callers ask just to learn whether there is a context.
template <typename Body>
int context_query(std::string_view name, const Body& body) {
  return runtime_call(name, [&] {
    if (current_context() == nullptr) return runtime_code(Fault::kNoCurrentDevice);
    body(*current_context());
    return 0;
  });
}

void require_device(int device) {
  require(device >= 0 && device < device_count(), "no such device", Fault::kNoSuchDevice);
}

// Apart from each context's switch. CANN 8 reads that one, and CANN 9 mostly this one.
std::atomic<int64_t> process_is_deterministic = 0;

void require_deterministic_switch(int option, int64_t value = 0) {
  require(option == 0 && (value == 0 || value == 1), "only the deterministic switch is known");
}

Timeout timeout_of(int32_t ms) {
  require(ms == -1 || ms > 0, "a timeout must be -1 or positive");
  return ms > 0 ? Timeout(ms) : std::nullopt;
}

bool is_reached_in(const Mark& mark, Timeout timeout) {
  try {
    mark.wait(timeout);
    return true;
  } catch (const Failure&) {
    return false;
  }
}

int synchronize(const AclStream& stream, int32_t timeout_ms) {
  const int aborts = *stream.aborts;
  if (!is_reached_in(stream.queue.mark(), timeout_of(timeout_ms))) return kStreamTimeout;
  static_cast<void>(stream.queue.idle());  // reports a failure of the work
  require(*stream.aborts == aborts, "the stream was aborted", Fault::kAborted);
  return 0;
}

Copy checked_copy(void* to, size_t room, const void* from, size_t count, int kind) {
  require(to != nullptr && from != nullptr, "a copy has a null address", Fault::kNullPointer);
  require(count <= room, "count exceeds destMax");
  require(kind >= 0 && kind <= 3, "unknown kind of copy");
  constexpr std::array kDirections{Direction::kHostToHost, Direction::kHostToDevice,
                                   Direction::kDeviceToHost, Direction::kDeviceToDevice};
  return {to, from, count, kDirections.at(kind)};
}

void allocate_checked(Space space, void** data, size_t bytes) {
  required_context();
  require(bytes > 0, "the size is 0");
  at(data) = allocate(space, bytes);
}

void release_checked(Space space, void* data) {
  require(data != nullptr, "the address is null", Fault::kNullPointer);
  release(space, data);
}

void reset_device(int device, bool force) {
  const std::scoped_lock lock(devices().mutex);
  int& references = devices().references[device];
  require(references > 0, "the device is not set", Fault::kNoCurrentDevice);
  if (force && references > 1) flag("a forced reset takes the device from its other users");
  references = force ? 0 : references - 1;
  if (references == 0 && streams().size() != 0) flag("a device is reset while streams live");
}

}  // namespace

extern "C" {

int aclInit(const char* json) {
  return call("aclInit", runtime_code, [&] {
    if (init_count == 0 && json != nullptr && !std::filesystem::exists(json)) return kInvalidFile;
    if (init_count++ > 0) return kRepeatedInit;
    if (json != nullptr) count_live(std::format("settings from {}", json), 1);
    return 0;
  });
}

int aclFinalize() {
  return runtime_call("aclFinalize", [] {
    if (init_count.exchange(0) > 1) flag("aclFinalize ends ACL for its other users");
  });
}

const char* aclGetRecentErrMsg() {
  thread_local std::array<char, 1024> text;
  const std::string message = take_last_failure();
  std::snprintf(text.data(), text.size(), "EE9999: %s\n", message.c_str());
  return message.empty() ? nullptr : text.data();
}

int aclsysGetCANNVersion(int package, char* version) {
  return call("aclsysGetCANNVersion", runtime_code, [&] {
    require(package == 0, "no such package");
    std::memset(&at(version), 0, 512);
    std::snprintf(version, 128, "8.1.RC1 (simulated)");
  });
}

const char* aclrtGetSocName() {
  static const auto* const name = new std::string(soc_name());
  return enter("aclrtGetSocName") ? nullptr : name->c_str();
}

int aclrtGetDeviceCount(uint32_t* count) {
  return runtime_call("aclrtGetDeviceCount", [&] { at(count) = device_count(); });
}

int aclrtSetDevice(int32_t device) {
  return runtime_call("aclrtSetDevice", [&] {
    require_device(device);
    const std::scoped_lock lock(devices().mutex);
    Context*& context = devices().defaults[device];
    if (context == nullptr) context = &devices().contexts.emplace_back(device, true);
    ++devices().references[device];
    bind_context(context);
  });
}

int aclrtResetDevice(int32_t device) {
  return runtime_call("aclrtResetDevice", [&] { reset_device(device, false); });
}

int aclrtResetDeviceForce(int32_t device) {
  return runtime_call("aclrtResetDeviceForce", [&] { reset_device(device, true); });
}

int aclrtGetDevice(int32_t* device) {
  return context_query("aclrtGetDevice",
                       [&](const Context& context) { at(device) = context.device; });
}

int aclrtCreateContext(void** context, int32_t device) {
  return runtime_call("aclrtCreateContext", [&] {
    require_device(device);
    const std::scoped_lock lock(devices().mutex);
    bind_context(&devices().contexts.emplace_back(device, false));
    at(context) = current_context();
  });
}

int aclrtGetCurrentContext(void** handle) {
  return context_query("aclrtGetCurrentContext", [&](Context& context) { at(handle) = &context; });
}

int aclrtSetCurrentContext(void* handle) {
  return runtime_call("aclrtSetCurrentContext", [&] {
    const std::scoped_lock lock(devices().mutex);
    require(std::ranges::any_of(devices().contexts, [&](auto& known) { return &known == handle; }),
            "not a context", Fault::kNoCurrentDevice);
    bind_context(static_cast<Context*>(handle));
  });
}

int aclrtCtxSetSysParamOpt(int option, int64_t value) {
  return runtime_call("aclrtCtxSetSysParamOpt", [&] {
    require_deterministic_switch(option, value);
    required_context().deterministic = value;
  });
}

int aclrtCtxGetSysParamOpt(int option, int64_t* value) {
  return runtime_call("aclrtCtxGetSysParamOpt", [&] {
    require_deterministic_switch(option);
    at(value) = required_context().deterministic;
  });
}

int aclrtSetSysParamOpt(int option, int64_t value) {
  return runtime_call("aclrtSetSysParamOpt", [&] {
    require_deterministic_switch(option, value);
    process_is_deterministic = value;
  });
}

int aclrtGetSysParamOpt(int option, int64_t* value) {
  return runtime_call("aclrtGetSysParamOpt", [&] {
    require_deterministic_switch(option);
    at(value) = process_is_deterministic;
  });
}

int aclrtSynchronizeDeviceWithTimeout(int32_t timeout_ms) {
  return runtime_call("aclrtSynchronizeDeviceWithTimeout", [&] {
    for (const auto& stream : streams_of(required_context().device)) {
      if (const int code = synchronize(*stream, timeout_ms)) return code;
    }
    return 0;
  });
}

int aclrtGetMemInfo(int attribute, size_t* free, size_t* total) {
  return runtime_call("aclrtGetMemInfo", [&] {
    const int device = required_context().device;
    const bool is_hbm = attribute == 1;
    at(free) = is_hbm ? free_bytes(device) : 0;
    at(total) = is_hbm ? total_bytes() : 0;
  });
}

int aclrtMalloc(void** data, size_t bytes, int policy) {
  return runtime_call("aclrtMalloc", [&] {
    require(policy >= 0 && policy <= 2, "unknown policy");
    allocate_checked(Space::kDevice, data, bytes);
  });
}

int aclrtFree(void* data) {
  return runtime_call("aclrtFree", [&] { release_checked(Space::kDevice, data); });
}

int aclrtMallocHost(void** data, size_t bytes) {
  return runtime_call("aclrtMallocHost", [&] { allocate_checked(Space::kPinned, data, bytes); });
}

int aclrtFreeHost(void* data) {
  return runtime_call("aclrtFreeHost", [&] { release_checked(Space::kPinned, data); });
}

// Waits for no stream.
int aclrtMemcpy(void* to, size_t room, const void* from, size_t count, int kind) {
  return runtime_call("aclrtMemcpy", [&] { checked_copy(to, room, from, count, kind)(); });
}

// The pages of CANN 8.5 and 9.0 ask for addresses aligned to 64 bytes. The code of those releases
// does not, their own copy operator passes any offset, and the pages of 9.1 drop the rule.
int aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t count, int kind,
                     void* handle) {
  return runtime_call("aclrtMemcpyAsync", [&] {
    const auto stream = current_stream(handle);
    require(kind != 0, "a copy within the host can't be queued", Fault::kUnsupported);
    const Mark mark = stream->enqueue(checked_copy(to, room, from, count, kind));
    if (space_of(to) == Space::kPageable || space_of(from) == Space::kPageable) mark.wait();
  });
}

int aclrtMemsetAsync(void* data, size_t room, int32_t value, size_t count, void* handle) {
  return runtime_call("aclrtMemsetAsync", [&] {
    require(count <= room, "count exceeds maxCount");
    const bool is_pinned = space_of(&at(static_cast<char*>(data))) == Space::kPinned;
    current_stream(handle)->enqueue(
        [value, buffer = is_pinned ? host_buffer(data, count) : device_buffer(data, count)] {
          std::memset(buffer.data, value, buffer.size);
        });
  });
}

int aclrtCreateStream(void** handle) {
  return runtime_call("aclrtCreateStream", [&] {
    require(streams().size() < 1984, "too many streams", Fault::kOutOfMemory);
    at(handle) = streams().add(new_stream());
  });
}

int aclrtSetStreamFailureMode(void* handle, uint64_t mode) {
  return runtime_call("aclrtSetStreamFailureMode", [&] {
    require(mode <= 1, "unknown mode");
    require(!current_stream(handle)->has_failure_mode.exchange(true), "the mode is already set");
  });
}

int aclrtDestroyStream(void* handle) {
  return runtime_call("aclrtDestroyStream", [&] {
    if (!current_stream(handle)->queue.mark().reached()) flag("a busy stream is destroyed");
    streams().remove(handle);
  });
}

int aclrtStreamQuery(void* handle, int* status) {
  return runtime_call("aclrtStreamQuery",
                      [&] { at(status) = any_stream(handle)->queue.idle() ? 0 : 1; });
}

int aclrtSynchronizeStreamWithTimeout(void* handle, int32_t timeout_ms) {
  return runtime_call("aclrtSynchronizeStreamWithTimeout", [&] {
    required_context();
    return synchronize(*any_stream(handle), timeout_ms);
  });
}

int aclrtSynchronizeStream(void* handle) { return aclrtSynchronizeStreamWithTimeout(handle, -1); }

int aclrtStreamAbort(void* handle) {
  return runtime_call("aclrtStreamAbort", [&] {
    require(chip() != Chip::k910, "this chip can't abort a stream", Fault::kUnsupported);
    current_stream(handle)->abort();
  });
}

int aclrtCreateEventExWithFlag(void** handle, uint32_t flags) {
  return runtime_call("aclrtCreateEventExWithFlag", [&] {
    require(flags != 0 && (flags & ~(kEventSync | kEventProgress | kEventTimeLine)) == 0,
            "unknown flags");
    at(handle) = events().add(std::make_shared<AclEvent>(required_context().device, flags));
  });
}

int aclrtDestroyEvent(void* handle) {
  return runtime_call("aclrtDestroyEvent", [&] { events().remove(handle); });
}

int aclrtRecordEvent(void* handle, void* stream_handle) {
  return runtime_call("aclrtRecordEvent", [&] {
    const auto stream = current_stream(stream_handle);
    const auto event = events().get(handle);
    require_current(event->timer.device(), "the event");
    const std::scoped_lock lock(event->mutex);
    auto ran = std::make_shared<std::atomic<bool>>(false);
    stream->enqueue([ran] { *ran = true; });
    event->timer.record(stream->queue);
    event->record = {.mark = event->timer.mark(), .ran = ran};
  });
}

int aclrtStreamWaitEvent(void* stream_handle, void* handle) {
  return runtime_call("aclrtStreamWaitEvent", [&] {
    const auto stream = current_stream(stream_handle);
    const auto event = events().get(handle);
    require((event->timer.flags() & kEventSync) != 0, "the event lacks the SYNC flag");
    const Record record = event->latest();
    stream->queue.wait_for(record.mark);
    // A record that was dropped holds this stream until it is aborted too.
    stream->enqueue([ran = record.ran, aborts = stream->aborts, before = stream->aborts->load()] {
      const auto deadline = Clock::now() + std::chrono::minutes(2);
      while (!*ran && *aborts == before) {
        if (Clock::now() > deadline) return flag("a stream waits for an event that was dropped");
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
    });
  });
}

int aclrtQueryEventStatus(void* handle, int* status) {
  return runtime_call("aclrtQueryEventStatus", [&] {
    const auto event = events().get(handle);
    const Record record = event->latest();
    at(status) = event->timer.done() && *record.ran ? 1 : 0;
  });
}

int aclrtSynchronizeEventWithTimeout(void* handle, int32_t timeout_ms) {
  return runtime_call("aclrtSynchronizeEventWithTimeout", [&] {
    const auto event = events().get(handle);
    const Record record = event->latest();
    if (!is_reached_in(record.mark, timeout_of(timeout_ms))) return kEventTimeout;
    static_cast<void>(event->timer.done());  // reports a failure of the work
    require(*record.ran, "the event's stream was aborted", Fault::kAborted);
    return 0;
  });
}

int aclrtEventElapsedTime(float* ms, void* start_handle, void* end_handle) {
  return runtime_call("aclrtEventElapsedTime", [&] {
    const auto start = events().get(start_handle);
    const auto end = events().get(end_handle);
    require((start->timer.flags() & end->timer.flags() & kEventTimeLine) != 0,
            "an event lacks the TIME_LINE flag");
    at(ms) = static_cast<float>(start->timer.milliseconds_until(end->timer));
  });
}

}  // extern "C"
}  // namespace sim::cann
