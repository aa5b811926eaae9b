// Point-to-point messages. A thread that waits for one moves it; a background thread, started on
// demand, moves those that nobody has waited for within a millisecond.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <thread>

#include "anynpu/plugin.h"
#include "plugins/cpu/comm/peers.h"
#include "plugins/cpu/comm/ring_messages.h"

namespace anynpu::cpu {

// Thread-safe.
class MessageDriver : public std::enable_shared_from_this<MessageDriver> {
 public:
  explicit MessageDriver(std::shared_ptr<Peers> peers)
      : peers_(std::move(peers)), messages_(*peers_) {}

  void post(const anynpu_message& message, const anynpu_completion& completion, int64_t timeout_ms);
  void progress(const std::function<bool()>& finished, int64_t wait_ms);
  void transfer(std::span<const anynpu_message> messages, const anynpu_call& call);
  // Ends the pending messages and the thread. This rank has left.
  void close();

 private:
  void check(const anynpu_message& message, bool any_source) const;
  template <typename Body>
  void update(const Body& body);
  [[nodiscard]] uint64_t event_count() const;
  void drive(const std::function<bool()>& finished, Clock::time_point until);
  void start_thread();
  // Has the background thread take over the pending messages, unless a caller soon does.
  void request_thread();
  void run_thread();

  std::shared_ptr<Peers> peers_;
  std::mutex mutex_;
  RingMessages messages_;
  Clock::time_point next_full_check_;
  std::atomic<size_t> pending_ = 0;
  std::atomic<int> waiting_callers_ = 0;  // callers inside progress()

  std::once_flag started_;
  std::thread thread_;
  std::mutex sleep_mutex_;
  std::condition_variable wake_up_;
  std::atomic<bool> is_requested_ = false;
  std::atomic<bool> is_asleep_ = false;
  std::atomic<bool> is_closing_ = false;
};

}  // namespace anynpu::cpu
