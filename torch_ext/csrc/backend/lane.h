// A group's traffic on one kind of memory, as c10d's asynchronous Work.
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
struct Label {
  c10d::OpType type;
  const char* title;
};

// A send or a receive. Its arguments have been checked.
struct Envelope {
  const at::Tensor& tensor;
  bool is_send;
  int peer;
  int tag;
  Milliseconds timeout;

  [[nodiscard]] Label label() const;
};

// Serves host-addressable memory: blocking calls run on the caller's thread, and others in a queue.
// Unfinished work keeps its lane alive.
class Lane : public std::enable_shared_from_this<Lane> {
 public:
  Lane(std::shared_ptr<Group> group, c10::Device device);
  virtual ~Lane();

  // May return null for a blocking call, which is then done or ordered on the current stream.
  WorkPtr submit(Label label, Request&& request, bool is_async);
  void run(const Op& op, Milliseconds timeout);
  bool offer(uint64_t key, Milliseconds timeout);
  WorkPtr submit(const Envelope& envelope);
  // Blocks until the device has done this lane's work and the current stream's.
  virtual void synchronize() {}

  void abort(const std::string& reason);
  // What broke the group, if anything did.
  [[nodiscard]] std::optional<Error> failure();
  // By rank; empty once the lane is closed.
  [[nodiscard]] std::vector<anynpu_peer_state> peer_states();
  // Gives unfinished work a short time, fails the rest and ends the lane's threads.
  void settle();
  // Also leaves the group.
  void close();
  // For the end of the process, after which no thread may run Python or free tensors.
  static void settle_all();

  [[nodiscard]] bool is_closed() const { return is_closed_; }
  [[nodiscard]] c10::Device device() const { return device_; }

  // Runs a call of the user's: raises torch's exceptions, or what a signal handler threw.
  template <typename Body>
  decltype(auto) guarded(const Body& body) {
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
  static constexpr std::chrono::seconds kLinger{5};

  // Null once the lane is closed.
  [[nodiscard]] std::shared_ptr<Group> find_group();
  [[nodiscard]] std::shared_ptr<Group> shared_group();
  // For the thread whose turn it is.
  [[nodiscard]] Group& group() const;
  [[nodiscard]] WorkQueue& collectives() const { return *collectives_; }
  // That of the latest message.
  [[nodiscard]] Milliseconds message_timeout() const { return message_timeout_; }

  virtual c10::intrusive_ptr<CollectiveWork> make_work(Label label, Request&& request);
  // These two have the turn.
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
  std::shared_ptr<Group> group_;  // changed only with the mutex and the turn
  std::shared_ptr<WorkQueue> collectives_ = std::make_shared<WorkQueue>();
  // Messages end on the plugin's threads, which must not block. The rest happens here.
  std::shared_ptr<WorkQueue> arrivals_ = std::make_shared<WorkQueue>();
  // Waits on behalf of messages' futures, so that they have a deadline.
  std::shared_ptr<WorkQueue> future_waits_ = std::make_shared<WorkQueue>();
  std::atomic<int> unfinished_sends_ = 0;
  std::atomic<Milliseconds> message_timeout_{};
  std::atomic<bool> is_settled_ = false;
  std::atomic<bool> is_closed_ = false;
};

// Picks the lane for the plugin's kind of memory, and lists it for settle_all().
std::shared_ptr<Lane> open_lane(std::shared_ptr<Group> group, c10::Device device);
std::unique_ptr<Lane> make_stream_lane(std::shared_ptr<Group> group, c10::Device device);

[[noreturn]] void fail_closed();
[[noreturn]] void fail_unfinished(const char* title, Milliseconds waited);
// Core's errors become torch's; others stay as they are.
std::exception_ptr translated(const std::exception_ptr& failure);
// Throws that, or what a signal handler threw.
[[noreturn]] void raise_to_user(const Error& error);

}  // namespace anynpu::torch_ext
