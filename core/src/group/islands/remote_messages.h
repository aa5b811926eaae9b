// Tagged messages to and from other islands.
#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "anynpu/message_matcher.h"
#include "group/islands/frame_channel.h"
#include "group/islands/island_layout.h"

namespace anynpu::group {

// The transport can only wait for one thing at a time, so each peer is served by one thread at a
// time: a caller of progress() if that peer is all there is to wait for, else a thread of its own.
// Thread-safe. Any failure breaks the group.
class RemoteMessages {
 public:
  RemoteMessages(const Place& place, const IslandLayout& layout, PeerMonitor& monitor);
  // After fail_all().
  ~RemoteMessages();

  // An any-source receive needs `claim`, and also waits inside the island. If that is where it is
  // matched, it must be withdrawn by the id that this returns, and `done` gets an error.
  uint64_t post(const Message& message, Milliseconds timeout, MessageDone done,
                Claim claim = nullptr);
  void withdraw(uint64_t id);

  [[nodiscard]] bool is_idle();
  // With `is_sole_source`, nothing but these messages can make `finished` true.
  void progress(const std::function<bool()>& finished, Milliseconds at_most, bool is_sole_source);
  // Makes progress() look at `finished` again.
  void notify();

  // Called at every tick: breaks the group if a message is overdue or has no sender left.
  void check_deadlines();
  void fail_all(const Error& error);

 private:
  // A payload is the data of a long message. Messages are given by their ids.
  struct RemotePeer {
    RemotePeer(PeerMonitor& monitor, int peer) : rank(peer), frames(monitor, peer) {}

    int rank;
    FrameChannel frames;
    std::map<uint64_t, uint64_t> unconfirmed;  // by frame number: short sends past the window
    std::vector<uint64_t> held_back;           // offers whose payloads have not started
    std::deque<uint64_t> moving;               // payloads that both ends have started
    std::optional<Error> departure;            // once the peer has gone and all its frames are read
    bool is_served = false;
    Transfer* awaited_frame = nullptr;  // by the thread that serves it
    bool was_used = false;              // since its own thread last looked
    bool is_urgent = false;             // a caller waits and can't serve it
    bool is_asleep = false;             // its own thread, until the next message
    std::condition_variable wake_up;
    std::thread thread;
  };
  using Lock = std::unique_lock<std::mutex>;

  RemotePeer& open(int rank);
  void start_send(PostedMessage& send);
  void accept_offer(PostedMessage& receive, uint64_t offer_id);
  void release_payloads(RemotePeer& peer);

  // Runs the callbacks that are due, without the lock.
  void report_ended(Lock& lock);
  void check_departure(const RemotePeer& peer);

  [[nodiscard]] bool has_any_source() const { return matcher_.count_for(ANYNPU_ANY_SOURCE) > 0; }
  [[nodiscard]] bool needs_service(const RemotePeer& peer) const;
  void request_thread(RemotePeer& peer);
  void run_thread(RemotePeer& peer);
  void serve(RemotePeer& peer, Lock& lock);
  void take_frame(RemotePeer& peer, Lock& lock);
  void finish_payload(RemotePeer& peer, Lock& lock);

  const Place& place_;
  const IslandLayout& layout_;
  PeerMonitor& monitor_;

  std::mutex mutex_;
  std::condition_variable changed_;
  bool is_closed_ = false;
  MessageMatcher matcher_{place_, std::bind_front(&RemoteMessages::accept_offer, this)};
  std::map<uint64_t, Transfer> payloads_;  // those that have started
  int ticks_without_senders_ = 0;
  size_t reporting_threads_ = 0;  // inside report_ended()
  std::map<int, RemotePeer> peers_;
};

}  // namespace anynpu::group
