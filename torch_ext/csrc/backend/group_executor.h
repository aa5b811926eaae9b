// Runs a group's collectives and messages on one kind of memory, and gives c10d's Work for them.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "backend/request.h"
#include "backend/work_queue.h"
#include "bridge.h"

namespace anynpu::torch_ext {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// What c10d and the profiler call an operation.
struct WorkName {
  c10d::OpType type;
  const char* title;
};

// A send or a receive whose arguments have been checked.
struct MessageRequest {
  const at::Tensor& tensor;
  bool is_send;
  int peer;
  int tag;
  Milliseconds timeout;

  [[nodiscard]] WorkName work_name() const;
};

// This base class serves host-addressable memory: blocking calls run on the caller's thread, and
// others in a queue. Unfinished work keeps its executor alive.
class GroupExecutor : public std::enable_shared_from_this<GroupExecutor> {
 public:
  GroupExecutor(std::shared_ptr<Group> group, c10::Device device);
  virtual ~GroupExecutor();

  // May return null for a blocking call, which is then done or ordered on the current stream.
  WorkPtr submit(WorkName work_name, CollectiveRequest&& request, bool is_async);
  void run(const Op& op, Milliseconds timeout);
  bool offer(uint64_t key, Milliseconds timeout);
  WorkPtr submit(const MessageRequest& request);
  // Blocks until the device has done this executor's work and the current stream's.
  virtual void synchronize() {}

  void abort(const std::string& reason);
  // What broke the group, if anything did.
  [[nodiscard]] std::optional<Error> failure();
  // By rank; empty once the executor is closed.
  [[nodiscard]] std::vector<anynpu_peer_state> peer_states();
  // Gives unfinished work a short time, fails the rest and ends the executor's threads.
  void drain_and_stop();
  // As drain_and_stop(), and then leaves the group.
  void close();
  // For the end of the process, after which no thread may run Python or free tensors.
  static void drain_and_stop_all();

  [[nodiscard]] bool is_closed() const { return is_closed_; }
  [[nodiscard]] c10::Device device() const { return device_; }

  // Runs a call of the user's: raises torch's exceptions, or what a signal handler threw.
  template <typename Body>
  decltype(auto) as_user_call(const Body& body) {
    try {
      origin_.check();
      return body();
    } catch (const Error& error) {
      raise_for(error);
    }
  }

 protected:
  class QueuedWork;
  class CollectiveWork;

  // A slower peer may still need what a leaving rank has issued and never waited for.
  static constexpr std::chrono::seconds kDrainTimeout{5};

  // Null once the executor is closed.
  [[nodiscard]] std::shared_ptr<Group> find_group();
  [[nodiscard]] std::shared_ptr<Group> shared_group();
  // Only for the thread that has exclusive access to the queue of collectives.
  [[nodiscard]] Group& group() const;
  [[nodiscard]] WorkQueue& collectives() const { return *collectives_; }
  // The timeout of the latest message.
  [[nodiscard]] Milliseconds message_timeout() const { return message_timeout_; }

  virtual c10::intrusive_ptr<CollectiveWork> make_work(WorkName work_name,
                                                       CollectiveRequest&& request);
  // These two are called with exclusive access to the queue of collectives.
  virtual void before_blocking_call() {}
  virtual void after_blocking_call() {}
  // Returns whether all collectives and sends have ended in the time that they are given.
  virtual bool drain();
  virtual void after_leaving() {}

 private:
  class MessageWork;

  template <typename Body>
  void run_blocking(const Body& body);
  [[noreturn]] void raise_for(const Error& error);

  Origin origin_;
  c10::Device device_;
  int rank_;
  std::mutex group_mutex_;
  std::shared_ptr<Group> group_;  // changed only under the mutex and exclusive access
  std::shared_ptr<WorkQueue> collectives_ = std::make_shared<WorkQueue>();
  // Messages end on the plugin's threads, which must not block. This queue completes their Work.
  std::shared_ptr<WorkQueue> completions_ = std::make_shared<WorkQueue>();
  // Waits on behalf of messages' futures, so that they have a deadline.
  std::shared_ptr<WorkQueue> future_waits_ = std::make_shared<WorkQueue>();
  std::atomic<int> unfinished_sends_ = 0;
  std::atomic<Milliseconds> message_timeout_{};
  std::atomic<bool> is_stopped_ = false;
  std::atomic<bool> is_closed_ = false;
};

// Picks the executor for the plugin's kind of memory, and lists it for drain_and_stop_all().
std::shared_ptr<GroupExecutor> open_executor(std::shared_ptr<Group> group, c10::Device device);
std::unique_ptr<GroupExecutor> make_stream_executor(std::shared_ptr<Group> group,
                                                    c10::Device device);

[[noreturn]] void fail_closed();
[[noreturn]] void fail_unfinished(const char* title, Milliseconds waited);
// Core's errors become torch's; others stay as they are.
std::exception_ptr translated(const std::exception_ptr& failure);
// Throws what a signal handler threw, if anything, and otherwise the translated error.
[[noreturn]] void raise_to_user(const Error& error);

}  // namespace anynpu::torch_ext
