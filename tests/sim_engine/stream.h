// Streams and events. Queued work is held back for `lag_ms`, unless the host waits or asks for it
// or for work that an event orders after it. So code that lacks a wait reads stale data, while
// code that has its waits loses no time.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

namespace sim {

using Clock = std::chrono::steady_clock;
using Timeout = std::optional<std::chrono::milliseconds>;

struct Queue;

// A point in a stream: all that was queued on it until then. An empty mark is always reached.
struct Mark {
  std::shared_ptr<Queue> queue;
  uint64_t position = 0;

  // Does not wait, but stops holding the work back.
  [[nodiscard]] bool reached() const;
  // Refuses with kTimeout. Failures of the work are left to the stream.
  void wait(Timeout timeout = {}) const;
};

struct Cost {
  double flops = 0;          // takes the device's one compute unit for flops / compute_gflops
  bool meets_peers = false;  // may block
};

class Stream {
 public:
  explicit Stream(int device);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();  // does not wait; queued work still runs

  [[nodiscard]] int device() const;

  // `work` holds the Buffers that it uses. A Failure that it throws is reported once, by the next
  // synchronize() or idle() of the stream or of an event on it; later work still runs.
  Mark enqueue(std::function<void()> work, Cost cost = {});
  // Blocks while the stream is full. enqueue() does so itself, except for work that meets peers.
  void wait_for_room() const;
  void wait_for(const Mark& mark);
  [[nodiscard]] Mark mark() const;

  bool idle() const;
  void synchronize(Timeout timeout = {}) const;

 private:
  std::shared_ptr<Queue> queue_;
};

// Includes the work of destroyed streams.
void synchronize_device(int device);

// An event that was never recorded counts as done.
class Event {
 public:
  explicit Event(int device, unsigned flags = 0) : device_(device), flags_(flags) {}

  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] unsigned flags() const { return flags_; }  // the vendor's

  void record(Stream& stream);
  [[nodiscard]] Mark mark() const;  // the latest record, for Stream::wait_for()
  [[nodiscard]] bool done() const;
  void synchronize() const;
  // Refuses unless both are recorded and done.
  [[nodiscard]] double milliseconds_until(const Event& end) const;

 private:
  [[nodiscard]] Clock::time_point time() const;

  int device_;
  unsigned flags_;
  mutable std::mutex mutex_;
  Mark mark_;
  std::shared_ptr<Clock::time_point> time_;
};

}  // namespace sim
