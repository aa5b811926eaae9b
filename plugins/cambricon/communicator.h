// A CNCL communicator with what CNCL lacks: deadlines, an abort that neither blocks nor frees
// what another thread uses, and order between queues.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "plugins/cambricon/neuware.h"

namespace anynpu::cambricon {

// Each has a watchdog thread, which alone releases the CNCL handle.
class Communicator {
 public:
  using Clock = std::chrono::steady_clock;

  // Takes over the handle. The communicator lives until close() or abort() has released it.
  static std::shared_ptr<Communicator> start(cnclComm_t handle, int device);

  // Throws, once, if a communicator of the device has broken with work still queued. `context` is
  // added to the message.
  static void report_lost_work(int device, std::string_view context = {});

  // Runs `enqueue` and gives what it queued the call's deadline. A failure breaks the communicator,
  // since the peers are now ahead of this rank.
  void launch(std::string_view name, const anynpu_call& launch,
              const std::function<void(cnclComm_t)>& enqueue);

  void abort(const Error& cause);
  void check_health();
  // Lets queued work finish or reach its deadline, then releases the handle.
  void close();

 private:
  using Lock = std::unique_lock<std::mutex>;
  using Notifier =
      Owned<cnrtNotifier_t, &Cnrt::cnrtNotifierCreateWithFlags, &Cnrt::cnrtNotifierDestroy>;

  struct Pending {
    std::string_view name;
    cnrtQueue_t queue;
    std::chrono::milliseconds timeout;
    std::unique_ptr<Notifier> finished;
  };

  Communicator(cnclComm_t handle, int device) : handle_(handle), device_(device) {}

  void watch();
  void release();
  // These need mutex_.
  void track(std::string_view name, const anynpu_call& launch);
  void poll();
  void retire_finished();
  void break_with(const Error& cause);

  std::mutex handle_mutex_;  // keeps a launch and the release apart; taken before mutex_
  cnclComm_t handle_;
  int device_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Pending> pending_;
  Clock::time_point oldest_since_;  // when the first of pending_ became the first
  std::vector<std::unique_ptr<Notifier>> spare_notifiers_;
  std::optional<Error> failure_;
  bool lost_work_ = false;  // and not yet reported
  bool closing_ = false;
  bool releasing_ = false;
  bool released_ = false;
};

}  // namespace anynpu::cambricon
