// Follows the communication that is queued on one device, and everything that is queued behind it.
//
// An SDK gives a collective no deadline, and when one fails, the work behind it either never runs
// or runs on wrong data. So the tracker times each one, knows which streams and events come after
// it and what they write, and turns a failure into an error for exactly those.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <span>

#include "anynpu/types.h"
#include "tracker/lost_memory.h"
#include "tracker/timeline.h"

namespace anynpu {

// Thread-safe. The device must be current. Nothing is queued under the lock, because queueing
// blocks once a stream is full.
class WorkTracker {
  struct StreamState;

 public:
  // One for each plugin and device, never destroyed.
  static WorkTracker& of(const Plugin& plugin, int device);
  static WorkTracker& of(const Context& context) { return of(*context.plugin, context.device); }

  // ---- Any work on a stream: work_tracker.cpp ----

  // Lives while work is being queued on the context's stream.
  class Launch {
   public:
    explicit Launch(const Context& context);
    Launch(const Launch&) = delete;
    Launch& operator=(const Launch&) = delete;
    ~Launch();

    // Throws if failed work has left the memory wrong. Comes before writes().
    void reads(const void* data, size_t bytes);
    void reads(std::span<const Tensor> tensors);
    void writes(const void* data, size_t bytes, bool leaves_gaps = false);
    void writes(std::span<const Tensor> tensors);
    void writes_host_memory();

   private:
    friend WorkTracker;

    const Context& context_;
    WorkTracker* tracker_ = nullptr;  // null for host memory
    StreamState* stream_ = nullptr;
  };

  void record(anynpu_event* event, anynpu_stream* stream, Dependencies& recorded_after);
  void block(anynpu_stream* stream, anynpu_event* event, const Dependencies& recorded_after);

  [[nodiscard]] Dependencies copy_of(const Dependencies& recorded_after);
  [[nodiscard]] Dependencies dependencies_of(anynpu_stream* stream);
  // Those of new work on the stream that belong to other groups.
  [[nodiscard]] Dependencies prerequisites_of(const Context& context, const TimelineGroup& group);
  [[nodiscard]] Dependencies dependencies_of_device();

  // These two throw if one of the works has failed.
  [[nodiscard]] bool have_succeeded(const Dependencies& works);
  void wait_for_success(const Dependencies& works);
  // Nothing while a work is pending, else whether a failure has dropped one from the device.
  [[nodiscard]] std::optional<bool> was_dropped(const Dependencies& works);
  // Returns that too, and throws if the device still holds failed work after a while.
  bool wait_for_end(const Dependencies& works);

  // A fault of the device may show only once, to whoever asks first, so all queries go through
  // here. `stream` is null if it is not known.
  bool query(anynpu_stream* stream, anynpu_event* event);
  void wait_in_plugin(anynpu_stream* stream, const std::function<anynpu_status()>& wait);

  void lose(const void* data, size_t bytes, const Error& cause);
  void reuse(const void* data, size_t bytes);
  void forget(anynpu_stream* stream);

  // ---- Communication: communication.cpp ----

  std::shared_ptr<Timeline> open(std::shared_ptr<TimelineGroup> group, Timeline::Hooks hooks);
  // The timeline has failed or has no pending work. If its failure has been raised, streams stop
  // raising it.
  void close(Timeline& timeline);

  // Makes the stream wait for the timeline's work so far.
  void follow(const Timeline& timeline, anynpu_stream* stream);
  struct TrackedCall {
    std::string_view name;  // a literal
    uint64_t number = 0;    // 0 needs no confirmation
    bool waits_for_other_stream = false;
  };
  // Runs `enqueue`, after the timeline's earlier work and under the context's timeout. Returns the
  // count of its works with this one.
  uint64_t queue(const std::shared_ptr<Timeline>& timeline, const TrackedCall& call,
                 const Context& context, const std::function<void(Launch&)>& enqueue);
  // For the work that waits for another stream: it succeeds only with what that one now holds.
  void resolve(Timeline& timeline, uint64_t count, anynpu_stream* other);
  void confirm(Timeline& timeline, uint64_t calls);
  [[nodiscard]] uint64_t count_of(const Timeline& timeline);
  [[nodiscard]] Dependencies works_of(const std::shared_ptr<Timeline>& timeline);

  // The first failure stays.
  void fail(Timeline& timeline, const Error& error);
  // For a new group: streams stop raising earlier failures. Lost memory and events go on.
  void start_afresh();

  // A thread on which a wait for the whole device would never end.
  static thread_local bool holds_a_gate;

 private:
  using Lock = std::unique_lock<std::mutex>;

  // How long after a failure a caller waits for the device to drop the work, before it raises.
  static constexpr std::chrono::seconds kUnblockTime{2};

  // A stream's work from one new dependency up to the next.
  struct DependentWork {
    Dependencies after;
    PooledEvent
        reached;  // the stream has done what comes before; null if the plugin can't drop work
    std::vector<AddressRange> writes;
    bool writes_host_memory = false;
  };
  struct StreamState {
    Dependencies after;
    std::deque<DependentWork> dependent;  // until what each part waits for has succeeded
    int launches = 0;
    // While the device may still hold failed work.
    std::vector<std::shared_ptr<Timeline>> blocked_by;
    PooledEvent abort_after;
    bool is_aborted = false;
  };

  WorkTracker(const Plugin& plugin, int device) : plugin_(plugin), device_(device) {}

  PooledEvent record_marker(anynpu_stream* stream);
  void watch();

  // These need the lock. Those that are given it may let go of it meanwhile.
  StreamState& begin_launch(Lock& lock, anynpu_stream* stream);
  void wait_until_unblocked(Lock& lock, const std::function<Timeline*()>& failed);
  [[noreturn]] static void raise(Timeline& failed);
  bool query_locked(anynpu_stream* stream, anynpu_event* event);
  void suspect(anynpu_stream* stream, const Error& error);
  void poll();
  void poll(Timeline& timeline);
  void check_progress(Lock& lock, Timeline& timeline);
  void fail_locked(const std::shared_ptr<Timeline>& timeline, const Error& error);
  void lose_dependent_work(StreamState& state, const std::shared_ptr<Timeline>& cause);
  void stop_raising(const std::function<bool(const Timeline&)>& is_old_news);
  void unblock(anynpu_stream* stream, StreamState& state);

  const Plugin& plugin_;
  int device_;

  std::mutex spare_mutex_;  // taken last
  std::vector<anynpu_event*> spare_events_;

  std::mutex mutex_;
  std::condition_variable problem_found_;
  std::vector<std::shared_ptr<Timeline>> timelines_;
  std::map<anynpu_stream*, StreamState> streams_;
  LostMemory lost_;
  std::shared_ptr<Timeline> device_failure_;  // what a wait for the whole device raises
  bool is_watched_ = false;
};

}  // namespace anynpu
