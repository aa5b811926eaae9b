// Users' sends and receives on a device. They are matched on the host, so they behave as there.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <tuple>

#include "group/device/pair_channel.h"

namespace anynpu::group {

// Each message sends a header over the host engine, with the user's tag, once the work before it on
// its stream has succeeded. A small one's data follows through host memory, so that it needs no
// receive yet. A large one's goes over the devices' link when both ends are ready. Thread-safe.
class DeviceMessages {
 public:
  // The most that the host engines send without a receive.
  static constexpr size_t kLargestSmallMessage = 128 << 10;

  DeviceMessages(const Plugin& plugin, int device, std::shared_ptr<GroupHealth> health,
                 bool is_one_process);
  DeviceMessages(const DeviceMessages&) = delete;
  DeviceMessages& operator=(const DeviceMessages&) = delete;
  ~DeviceMessages();

  Route post(const Message& message, const Context& context, MessageDone done);
  void progress(const std::function<bool()>& finished, Milliseconds at_most);
  // Whether sends that have ended for their caller have yet to leave this process.
  [[nodiscard]] bool has_buffered_sends() const { return counters_->buffered_bytes > 0; }

 private:
  struct Header;
  class Pending;
  using PendingPtr = std::shared_ptr<Pending>;
  using Step = void (DeviceMessages::*)(const PendingPtr&);

  // Shared with the host engine's callbacks.
  struct MessageCounters {
    std::shared_ptr<TimelineGroup> timelines;
    std::atomic<size_t> buffered_bytes = 0;
    std::atomic<int> large_messages = 0;
    std::atomic<bool> is_closing = false;
  };

  void post_on_host(const PendingPtr& pending, Message message, Step next);

  // The steps of a message, on the worker.
  void take_step(Step step, const PendingPtr& pending) noexcept;
  void wait_until_ready(const PendingPtr& pending);
  void poll_ready();
  void send(const PendingPtr& pending);
  void check_header(const PendingPtr& pending);
  void receive(const PendingPtr& pending);
  void upload(const PendingPtr& pending);
  void finish(const PendingPtr& pending);
  void hand_to_channel(const PendingPtr& pending);
  void copy_and_wait(void* to, const void* from, size_t bytes, anynpu_copy_kind kind);

  const Plugin& plugin_;
  int device_;
  std::shared_ptr<GroupHealth> health_;
  bool is_one_process_;
  std::shared_ptr<MessageCounters> counters_ =
      std::make_shared<MessageCounters>(health_->timelines());

  // The worker's own.
  uint64_t next_number_ = 1;
  // By direction, peer and tag: none may overtake an earlier one that it could be taken for.
  std::map<std::tuple<int, int, int>, std::deque<PendingPtr>> not_ready_;
  std::optional<Backoff> polling_;
  std::optional<Stream> copy_stream_;
  std::map<int, PairChannel> channels_;

  WorkerThread worker_;
};

}  // namespace anynpu::group
