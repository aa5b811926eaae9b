#include "plugins/cpu/comm/ring_messages.h"

#include <algorithm>

#include "anynpu/plugin_support.h"

namespace anynpu::cpu {
namespace {

// Keeps a long message from starving other peers, and other threads of the lock.
constexpr int kPacketsPerTurn = 4;
// A packet with the next piece of the oldest accepted offer.
constexpr auto kPiece = MessageHeader::Kind::kOwner;

}  // namespace

RingMessages::RingMessages(Peers& peers)
    : peers_(peers), matcher_(peers.place(), [this](PostedMessage& receive, uint64_t offer_id) {
        PeerQueues& queues = queues_[receive.message.peer];
        queues.accepted_offers.push_back(offer_id);
        queues.receiving.queue.push_back(&receive);
      }) {
  queues_.reserve(peers.size());
  for (int peer = 0; peer < peers.size(); ++peer) {
    queues_.push_back({.out = Ring(peers.segment(), peers.rank(), peer),
                       .in = Ring(peers.segment(), peer, peers.rank())});
  }
}

template <typename Body>
void RingMessages::break_on_failure(const Body& body) {
  if (!peers_.broken()) {
    const anynpu_status status = support::catch_errors(body);
    if (status == ANYNPU_OK) return;
    peers_.break_with({status, support::error_text()});
  }
  // The queues keep stale pointers, but a broken communicator never looks at them again.
  matcher_.fail_all(peers_.failure());
}

int RingMessages::likely_peer() {
  return pending() == 0 ? -1 : matcher_.posted().rbegin()->second.message.peer;
}

void RingMessages::add(PostedMessage posted) {
  PostedMessage& added = matcher_.add(std::move(posted));
  break_on_failure([&] {
    if (added.message.is_send == 0) return matcher_.start_receive(added);
    if (auto departure = peers_.departure(added.message.peer, false)) throw Error(*departure);
    queues_[added.message.peer].unsent.push_back(&added);
  });
}

bool RingMessages::advance() {
  bool moved = false;
  break_on_failure([&] {
    // Taking turns, so that an any-source receive starves no sender.
    const int first = first_peer_;
    for (int i = 0; i < peers_.size(); ++i) {
      const int peer = (first + i) % peers_.size();
      if (read_from(peer)) {
        moved = true;
        first_peer_ = peer + 1;
      }
      moved |= write_to(peer);
    }
  });
  return moved;
}

bool RingMessages::write_to(int peer) {
  PeerQueues& queues = queues_[peer];
  bool wrote = false;
  const auto write = [&](const MessageHeader& packet, const std::byte* payload) {
    if (!queues.out.write(packet, payload)) return false;
    peers_.member(peer).on_message.notify_all();
    return wrote = true;
  };
  for (auto& offers = queues.accepted_offers; !offers.empty(); offers.pop_front()) {
    if (!write({.kind = MessageHeader::Kind::kAccept, .id = offers.front()}, nullptr)) break;
  }

  for (; !queues.unsent.empty(); queues.unsent.pop_front()) {
    PostedMessage& send = *queues.unsent.front();
    const MessageHeader packet = send.header(queues.out.largest_payload());
    if (!write(packet, send.data().data())) break;
    if (packet.kind == MessageHeader::Kind::kWhole) matcher_.finish(send);
  }

  for (int turn = 0; turn < kPacketsPerTurn && !queues.sending.queue.empty(); ++turn) {
    const auto rest = queues.sending.queue.front()->data().subspan(queues.sending.moved);
    const size_t bytes = std::min(rest.size(), queues.out.largest_payload());
    if (!write({.kind = kPiece, .bytes = bytes}, rest.data())) break;
    note_piece(queues, queues.sending, bytes);
  }
  return wrote;
}

bool RingMessages::read_from(int peer) {
  PeerQueues& queues = queues_[peer];
  int turn = 0;
  // What nobody waits for stays in the ring, from where it needs one copy less.
  for (; turn < kPacketsPerTurn && pending() > 0; ++turn) {
    const std::optional<MessageHeader> packet = queues.in.peek();
    if (!packet) break;
    const auto read = [&](std::byte* to) { queues.in.read_payload(*packet, to); };
    if (packet->kind == MessageHeader::Kind::kAccept) {
      queues.sending.queue.push_back(&matcher_.posted().at(packet->id));
    } else if (packet->kind == kPiece) {
      read(queues.receiving.queue.front()->data().data() + queues.receiving.moved);
      note_piece(queues, queues.receiving, packet->bytes);
    } else {
      matcher_.arrive(peer, *packet, read);
    }
    if (queues.in.consume(*packet)) peers_.wake_message_driver(peer);
  }
  return turn > 0;
}

void RingMessages::note_piece(PeerQueues& queues, LongMessages& messages, size_t bytes) {
  queues.has_moved_data = true;
  messages.moved += bytes;
  if (messages.moved < messages.queue.front()->data().size()) return;
  matcher_.finish(*messages.queue.front());
  messages.queue.pop_front();
  messages.moved = 0;
}

void RingMessages::check_peers(bool thorough) {
  break_on_failure([&] {
    check_departures(thorough);
    if (thorough) check_deadlines();
  });
}

// A receive that also waits elsewhere may have been served there, so it fails alone.
void RingMessages::give_up_on(PostedMessage& posted, const Error& error) {
  if (!posted.claim || posted.message.is_send != 0) throw Error(error);
  matcher_.finish(posted, error);
}

void RingMessages::check_departures(bool probe) {
  int present = peers_.size();
  for (int peer = 0; peer < peers_.size(); ++peer) {
    if (matcher_.count_for(peer) == 0 && matcher_.count_for(ANYNPU_ANY_SOURCE) == 0) continue;
    const std::optional<Error> departure = peers_.departure(peer, probe);
    if (!departure) continue;
    // What it sent before it went still counts.
    while (read_from(peer)) {
    }
    // Others may yet serve an any-source receive, if this one left in good order.
    const bool left = peers_.has_left(peer);
    const bool last = --present == 1;
    if (matcher_.count_for(peer) == 0 && left && !last) continue;
    for (auto next = matcher_.posted().begin(); next != matcher_.posted().end();) {
      PostedMessage& posted = (next++)->second;
      const int wanted = posted.message.peer;
      const bool has_no_sender = !left || (last && !posted.claim);
      if (wanted == peer || (wanted == ANYNPU_ANY_SOURCE && has_no_sender)) {
        give_up_on(posted, *departure);
      }
    }
  }
}

void RingMessages::check_deadlines() {
  const auto now = Clock::now();
  for (auto next = matcher_.posted().begin(); next != matcher_.posted().end();) {
    PostedMessage& posted = (next++)->second;
    const int peer = posted.message.peer;
    if (peer != ANYNPU_ANY_SOURCE && queues_[peer].has_moved_data) {
      posted.deadline = deadline_after(posted.timeout_ms);  // the peer is at work
    }
    if (now < posted.deadline) continue;
    give_up_on(posted, message_timeout(posted.message, posted.timeout_ms, peers_.place()));
  }
  for (PeerQueues& queues : queues_) queues.has_moved_data = false;
}

}  // namespace anynpu::cpu
