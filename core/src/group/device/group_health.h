// The failure that all parts of one device group share.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "group/engine.h"
#include "tracker/timeline.h"

namespace anynpu::group {

class Communicator;

// Thread-safe.
class GroupHealth {
 public:
  explicit GroupHealth(std::shared_ptr<Engine> host) : host_(std::move(host)) {}

  // The same ranks on the host plugin, for this group's use alone.
  [[nodiscard]] Engine& host() const { return *host_; }
  [[nodiscard]] const std::shared_ptr<TimelineGroup>& timelines() const { return timelines_; }

  void add(const std::shared_ptr<Communicator>& communicator);
  // Tells the peers and aborts the communicators. Returns the first failure.
  Error fail(const Error& error) noexcept;
  // For what an SDK reports: that is often the symptom of something that the host can name.
  Error fail_from_device(const Error& symptom, Milliseconds patience);

  [[nodiscard]] bool is_broken() const { return is_broken_; }
  void check() const;
  // Throws if one of the ranks has failed or gone; all ranks if there are none.
  void check_present(std::span<const int> ranks) const;

 private:
  std::shared_ptr<Engine> host_;
  std::shared_ptr<TimelineGroup> timelines_ = std::make_shared<TimelineGroup>();
  std::mutex mutex_;
  std::vector<std::weak_ptr<Communicator>> communicators_;
  std::optional<Error> failure_;  // set once, before `is_broken_`
  std::atomic<bool> is_broken_ = false;
};

}  // namespace anynpu::group
