// Point-to-point messages. A thread that waits for one moves it; a background thread, started on
// demand, moves those that nobody has attended to for a millisecond.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <thread>

#include "anynpu/plugin.h"
#include "plugins/cpu/comm/messages.h"
#include "plugins/cpu/comm/peers.h"

namespace anynpu::cpu {

// Thread-safe.
class Mailbox : public std::enable_shared_from_this<Mailbox> {
 public:
  explicit Mailbox(std::shared_ptr<Peers> peers) : peers_(std::move(peers)), messages_(*peers_) {}

  void post(const anynpu_message& message, const anynpu_completion& completion, int64_t timeout_ms);
  void progress(const std::function<bool()>& finished, int64_t wait_ms);
  void transfer(std::span<const anynpu_message> messages, const anynpu_call& call);
  // Ends the pending messages and the thread. This rank has left.
  void close();

 private:
  void check(const anynpu_message& message, bool any_source) const;
  template <typename Body>
  void update(const Body& body);
  [[nodiscard]] uint64_t stamp() const;
  void drive(const std::function<bool()>& finished, Clock::time_point until);
  void start_thread();
  void summon_thread();
  void tend();

  std::shared_ptr<Peers> peers_;
  std::mutex mutex_;
  Messages messages_;
  Clock::time_point next_audit_;
  std::atomic<size_t> pending_ = 0;
  std::atomic<int> drivers_ = 0;  // callers inside progress()

  std::once_flag started_;
  std::thread thread_;
  std::mutex nap_mutex_;
  std::condition_variable nap_;
  std::atomic<bool> summoned_ = false;
  std::atomic<bool> dormant_ = false;
  std::atomic<bool> closing_ = false;
};

}  // namespace anynpu::cpu
