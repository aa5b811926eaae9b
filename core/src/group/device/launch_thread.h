// Launches the calls that may have to wait for other ranks, so that the caller need not.
#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "group/device/communicator.h"
#include "group/device/worker_thread.h"

namespace anynpu::group {

// A job runs on a stream of its own, after what the caller's stream holds, and that stream then
// comes after the job's work. One caller at a time.
class LaunchThread {
 public:
  using Job = std::function<Route(const Context&)>;

  LaunchThread(const Plugin& plugin, int device, std::shared_ptr<GroupHealth> health,
               Communicator& communicator);

  [[nodiscard]] bool is_busy() const { return shared_->unfinished > 0; }
  // Waits for the job, but not once the group has failed: an SDK call may never return.
  Route run(Job job, const Context& context);

  // Whether the plugin can hold a stream for work that is not yet queued.
  bool has_gate();
  // Returns at once, and holds the context's stream at the gate meanwhile.
  void defer(std::string_view name, Job job, const Context& context,
             const std::function<void(WorkTracker::Launch&)>& declare_memory);

 private:
  // What the jobs use.
  struct JobResources {
    JobResources(const Plugin& plugin, int device) : plugin(plugin), device(device) {}
    ~JobResources();

    const Plugin& plugin;
    int device;
    std::optional<Stream> stream;
    anynpu_gate* gate = nullptr;
    std::atomic<int> unfinished = 0;
  };

  // The job's context, and the point in the caller's stream that it comes after.
  std::pair<Context, std::shared_ptr<Event>> hand_over(const Context& context);

  std::shared_ptr<GroupHealth> health_;
  Communicator& communicator_;
  std::shared_ptr<JobResources> shared_;
  bool has_asked_for_gate_ = false;
  WorkerThread worker_;
};

}  // namespace anynpu::group
