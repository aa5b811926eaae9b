// Moves the bytes of messages through the rings. Never waits, and is not thread-safe.
#pragma once

#include <cstdint>
#include <list>
#include <vector>

#include "anynpu/message_matcher.h"
#include "plugins/cpu/comm/peers.h"
#include "plugins/cpu/comm/ring.h"

namespace anynpu::cpu {

// A failure breaks the communicator and ends every message; nothing here throws it.
class RingMessages {
 public:
  explicit RingMessages(Peers& peers);

  void add(PostedMessage posted);
  // Does a bounded amount of what can be done now, and returns whether there was any.
  bool advance();
  // Looks for peers that are gone. When `thorough`, also for killed ones and for deadlines.
  void check_peers(bool thorough);

  [[nodiscard]] size_t pending() const { return matcher_.count(); }
  // The peer that the next packet will probably come from, or a negative number.
  [[nodiscard]] int likely_peer();
  std::vector<EndedMessage> take_ended() { return matcher_.take_ended(); }

 private:
  // The long messages of one direction, in the order of their acceptance. They pass one at a time.
  struct LongMessages {
    std::list<PostedMessage*> queue;
    size_t moved = 0;  // bytes of the first
  };

  struct PeerQueues {
    Ring out;
    Ring in;
    std::list<uint64_t> accepted_offers;  // that the peer has yet to be told of
    std::list<PostedMessage*> unsent;
    LongMessages sending;
    LongMessages receiving;
    bool has_moved_data = false;  // since the last check of deadlines
  };

  template <typename Body>
  void break_on_failure(const Body& body);
  bool write_to(int peer);
  bool read_from(int peer);
  void note_piece(PeerQueues& queues, LongMessages& messages, size_t bytes);
  void give_up_on(PostedMessage& posted, const Error& error);
  void check_departures(bool probe);
  void check_deadlines();

  Peers& peers_;
  MessageMatcher matcher_;
  std::vector<PeerQueues> queues_;
  int first_peer_ = 0;
};

}  // namespace anynpu::cpu
