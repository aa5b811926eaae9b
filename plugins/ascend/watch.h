// Gives HCCL's queued work a deadline and an abort, neither of which HCCL offers per call.
//
// A collective whose peer never comes blocks its stream, and every stream that waits for that one.
// When its communicator fails, exactly those streams are emptied, and the next wait for each of
// them reports why, so that nobody reads results that were never computed.
#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string_view>
#include <vector>

#include "plugins/ascend/sdk/sdk.h"

namespace anynpu::ascend {

// A point in a stream's work. Ticks order the points of all streams of a device.
struct Mark {
  aclrtStream stream = nullptr;
  uint64_t tick = 0;  // 0: nowhere
};

// What broke a communicator. Only its device's Watch touches it.
struct Health {
  std::optional<Error> failure;
};

// One for each device, which must be current. Thread-safe. Nothing is queued under its lock,
// because queueing blocks once a blocked stream is full.
class Watch {
 public:
  // Follows the work that a communicator has just queued. `what` is a literal.
  void follow(Health& owner, std::string_view what, const anynpu_call& call);
  void throw_if_failed(const Health& owner);
  // The first failure stays.
  void fail(Health& owner, const Error& error);
  // Fails the communicators whose work is overdue.
  void poll();
  // Waits until the communicator's work has finished or failed, and forgets it.
  void close(Health& owner);
  // For a new communicator: failures of closed ones that nobody asked about are now old news.
  void start_afresh();
  void forget(aclrtStream stream);
  [[nodiscard]] bool has_pending_work();

  // Take it before the event is recorded.
  Mark mark(aclrtStream stream) { return {.stream = stream, .tick = ++ticks_}; }
  [[nodiscard]] bool was_dropped(const Mark& mark);
  // Makes the stream wait for the event, unless that would never end.
  void block(aclrtStream stream, aclrtEvent event, const Mark& mark);

  // A fault of the device may show only once, to whoever asks first, so every query comes here.
  [[nodiscard]] bool query(aclrtStream stream);
  [[nodiscard]] bool query(aclrtEvent event, const Mark& mark);

  // These end at the latest when a deadline passes.
  void synchronize(aclrtStream stream);
  void synchronize(aclrtEvent event, const Mark& mark);
  void synchronize_device();

 private:
  using Clock = std::chrono::steady_clock;

  struct Pending {
    Health* owner;
    std::string_view what;
    int64_t timeout_ms;
    Clock::time_point deadline;
    aclrtStream stream;
    aclrtEvent done;
    std::map<aclrtStream, uint64_t> blocks;  // each stream that waits for it, from which tick on
  };

  // The work of a stream that failed with a communicator.
  struct Loss {
    [[nodiscard]] bool is_stuck() const { return dropped_until == 0; }

    Error error;
    const Health* cause = nullptr;  // null once it is closed
    uint64_t from = 0;              // the first tick that depended on the communicator
    uint64_t dropped_until = 0;     // 0 while the stream could not be emptied
    bool reported = false;
  };

  aclrtEvent spare_event();
  void drain(const Health& owner);
  // Repeats a synchronising call with the time to the next deadline. `settled(waited)` runs under
  // the lock, before and after, and ends the wait by throwing or by returning true.
  void wait(std::string_view name, const std::function<aclError(int32_t)>& synchronize,
            const std::function<bool(bool)>& settled);

  // These need the lock.
  bool retire(size_t index);  // whether the work has finished or failed, and so left the list
  void retire_finished();
  void drop_work(Health& owner, const Error& error);
  void drop_all_work(const Error& error);
  bool ask(const std::function<bool()>& question);
  void empty(aclrtStream stream, Loss loss);
  Loss* loss_of(aclrtStream stream);
  bool link(aclrtStream stream, const Mark& mark);
  [[nodiscard]] int32_t ms_to_deadline() const;
  static void report(Loss& loss, bool waited);

  std::atomic<uint64_t> ticks_ = 0;
  std::mutex closing_;  // so that no close() destroys an event that another waits for
  std::mutex mutex_;
  std::deque<Pending> pending_;
  std::vector<aclrtEvent> spare_events_;
  std::map<aclrtStream, Loss> losses_;
};

}  // namespace anynpu::ascend
