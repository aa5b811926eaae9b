// What the work tracker knows of one communicator's queued work. All of it is under the tracker's
// lock.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "anynpu/process.h"
#include "anynpu/runtime.h"

namespace anynpu {

struct Timeline;

// The communication that something on a device comes after.
struct Dependencies {
  struct Item {
    std::shared_ptr<Timeline> timeline;
    uint64_t count;  // its first so many works
  };

  // Returns whether that added work which has yet to succeed.
  bool add(const Dependencies& other);
  void drop_succeeded();
  void drop_failed();
  [[nodiscard]] bool have_succeeded() const;
  // The timeline of a work that has failed, or null.
  [[nodiscard]] Timeline* failed() const;

  std::vector<Item> items;  // at most one for each timeline
};

// One of the plugin's events; it goes back to the tracker for reuse.
using PooledEvent = std::shared_ptr<anynpu_event>;

// Shared by the timelines of one process group, which fail together.
struct TimelineGroup {
  std::atomic<bool> was_raised = false;  // a caller has been told of the failure
};

// A work has succeeded once the device has done it, the SDK has reported no error and the ranks
// have confirmed its call. When one fails, so do all the later ones.
struct Timeline {
  struct Work {
    std::string_view name;  // a literal
    Milliseconds timeout;
    uint64_t call;  // must be confirmed first
    anynpu_stream* stream;
    Dependencies after;
    PooledEvent begun;
    PooledEvent ended;  // null during the launch
    bool is_done = false;
    // For work that only waits for another stream: what that stream was given, once it is known.
    std::optional<Dependencies> stands_for = Dependencies{};
    std::optional<RunningClock::time_point> runnable_since;
  };

  struct Hooks {
    // Throws the SDK's error. Runs under the lock, so it must not block.
    std::function<void()> check_communicator;
    // Throws if a rank that the work needs has gone. This and the next run on the watchdog.
    std::function<void()> check_peers;
    // Told once of a problem that the tracker has found; must call WorkTracker::fail().
    std::function<void(const Error&)> report;
  };

  [[nodiscard]] uint64_t queued() const { return succeeded + pending.size(); }

  std::shared_ptr<TimelineGroup> group;
  Hooks hooks;
  std::deque<Work> pending;
  uint64_t succeeded = 0;
  uint64_t confirmed_calls = 0;
  std::optional<RunningClock::time_point> peer_gone_since;

  std::optional<Error> problem;  // nothing succeeds any more, and the hook is due
  bool was_hook_told = false;
  std::shared_ptr<const Error> failure;
  RunningClock::time_point failed_at;
  int blocked_streams = 0;      // that may still hold failed work
  bool lost_host_copy = false;  // no read of that memory can be checked
};

}  // namespace anynpu
