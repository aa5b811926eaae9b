// A plugin's communicator on a device, with its queued work under the tracker.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "group/device/group_health.h"
#include "tracker/work_tracker.h"

namespace anynpu::group {

// One launch at a time; the other methods are thread-safe.
class Communicator {
 public:
  // Takes over `handle`. `peers` are the group's ranks that it joins, or empty for all.
  static std::shared_ptr<Communicator> adopt(const Plugin& plugin, int device, anynpu_comm* handle,
                                             const std::shared_ptr<GroupHealth>& health,
                                             const std::vector<int>& peers = {});
  Communicator(const Plugin& plugin, int device, anynpu_comm* handle,
               std::shared_ptr<GroupHealth> health);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();  // waits for the queued work

  [[nodiscard]] anynpu_comm* handle() const { return handle_; }
  [[nodiscard]] const std::shared_ptr<Timeline>& launched() const { return launched_; }
  // The gates behind which streams wait for calls that another thread launches.
  [[nodiscard]] const std::shared_ptr<Timeline>& gated() const { return gated_; }

  // `enqueue` makes one call into the plugin. If it fails, so does a group with peers.
  using Enqueue = std::function<void(WorkTracker::Launch&, const anynpu_call&)>;
  void launch(const WorkTracker::TrackedCall& call, const Context& context, const Enqueue& enqueue);
  // At most one send and one receive for each peer, and none for this rank.
  void transfer(const WorkTracker::TrackedCall& call, std::span<const Message> messages,
                const Context& context);

  void check_health() const;
  void abort(const Error& cause) noexcept;

 private:
  const Plugin& plugin_;
  int device_;
  anynpu_comm* handle_;
  std::shared_ptr<GroupHealth> health_;
  WorkTracker& tracker_;
  std::shared_ptr<Timeline> launched_;
  std::shared_ptr<Timeline> gated_;
  std::once_flag aborted_;
};

}  // namespace anynpu::group
