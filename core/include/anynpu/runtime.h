// Owning wrappers for a plugin's devices, streams and events, and the context of a launch.
#pragma once

#include <chrono>
#include <cstddef>
#include <memory>

#include "anynpu/plugin.h"
#include "anynpu/registry.h"

namespace anynpu {

using Milliseconds = std::chrono::milliseconds;

class WorkTracker;
struct Dependencies;

// Where and how work runs. Cheap to copy.
struct Context {
  const Plugin* plugin = nullptr;
  int device = 0;
  anynpu_stream* stream = nullptr;  // may be null for a plugin with host memory
  int threads = 1;
  Milliseconds timeout{0};          // for peers; 0 means the group's
  bool (*interrupted)() = nullptr;  // polled by the calling thread during long waits
  // Whether a group may return before it knows a call's route; it then returns the likely one.
  bool may_defer = false;

  // The same threads and limits on the host plugin.
  [[nodiscard]] Context on_host() const;
};

int device_count(const Plugin& plugin);
anynpu_device_info device_info(const Plugin& plugin, int device);

// Makes a device current on this thread, then restores the one before it.
class DeviceGuard {
 public:
  DeviceGuard(const Plugin& plugin, int device);
  explicit DeviceGuard(const Context& context) : DeviceGuard(*context.plugin, context.device) {}
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  const Plugin& plugin_;
  int restore_ = -1;
};

class Stream {
 public:
  Stream(const Plugin& plugin, int device, bool high_priority = false);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();  // waits for the stream's work

  [[nodiscard]] anynpu_stream* handle() const { return handle_; }
  [[nodiscard]] Context context() const {
    return {.plugin = &plugin_, .device = device_, .stream = handle_};
  }

 private:
  const Plugin& plugin_;
  int device_;
  anynpu_stream* handle_ = nullptr;
};

// Whatever depends on communication that has failed throws that failure: a wait or query of a
// stream or event that came after it, and a read of memory that it or later work was to write.
class Event {
 public:
  Event(const Plugin& plugin, int device, bool timing = false);
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event();

  void record(anynpu_stream* stream);
  // Later work on the stream waits for the latest record.
  void block(anynpu_stream* stream) const;
  // The same for a stream that may be another device's.
  void block(const Context& waiter) const;
  [[nodiscard]] bool done() const;
  void synchronize() const;
  // For freeing what the work used: to these, work that a failure has dropped is done.
  [[nodiscard]] bool has_passed() const;
  void drain() const;
  [[nodiscard]] float elapsed_ms(const Event& end) const;

 private:
  const Plugin& plugin_;
  int device_;
  anynpu_event* handle_ = nullptr;
  WorkTracker& tracker_;
  std::unique_ptr<Dependencies> recorded_after_;  // under the tracker's lock
};

// Those with a context act on its stream.
void synchronize(const Context& context);
bool is_idle(const Context& context);
void synchronize_device(const Plugin& plugin, int device);
// For freeing what the work used: these also return when a failure has dropped it.
void drain(const Context& context);
void drain_device(const Plugin& plugin, int device);
void wait_for(const Context& context, anynpu_stream* other);
void set_bytes(const Context& context, void* to, uint8_t value, size_t bytes);
// Queued: host memory must stay valid until the stream has passed the copy.
void copy_bytes(const Context& context, void* to, const void* from, size_t bytes,
                anynpu_copy_kind kind);

}  // namespace anynpu
