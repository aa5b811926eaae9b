#include "plugins/cpu/comm/messages.h"

#include <algorithm>

#include "anynpu/plugin_support.h"

namespace anynpu::cpu {
namespace {

// Keeps a long message from starving other peers, and other threads of the lock.
constexpr int kPacketsPerTurn = 4;

// The oldest entry with this tag and peer, or `best` if that is older.
template <typename Map>
auto oldest(Map& map, int64_t tag, int peer, typename Map::iterator best) {
  const auto entry = map.lower_bound({tag, peer, 0});
  if (entry == map.end()) return best;
  const auto& [its_tag, its_peer, order] = entry->first;
  const bool older = best == map.end() || order < std::get<2>(best->first);
  return its_tag == tag && its_peer == peer && older ? entry : best;
}

std::string with_tag(int64_t tag) {
  return tag == kTransferTag || tag == 0 ? "" : std::format(" with tag {}", tag);
}

}  // namespace

Messages::Messages(Peers& peers) : peers_(peers) {
  links_.reserve(peers.size());
  for (int peer = 0; peer < peers.size(); ++peer) {
    links_.push_back({.out = Ring(peers.segment(), peers.rank(), peer),
                      .in = Ring(peers.segment(), peer, peers.rank())});
  }
}

template <typename Body>
void Messages::guard(const Body& body) {
  if (!peers_.broken()) {
    const anynpu_status status = support::catch_errors(body);
    if (status == ANYNPU_OK) return;
    peers_.break_with({status, support::error_text()});
  }
  // The links keep stale handles, but a broken communicator never looks at them again.
  const Error cause = peers_.failure();
  while (!pending_.empty()) finish(pending_.begin(), cause);
}

void Messages::finish(Handle message, std::optional<Error> error) {
  --(message->peer == ANYNPU_ANY_SOURCE ? any_source_ : links_[message->peer].awaited);
  outcomes_.push_back({message->completion, message->peer, std::move(error)});
  pending_.erase(message);
}

int Messages::likely_peer() const { return pending_.empty() ? -1 : pending_.back().peer; }

void Messages::add(const anynpu_message& message, int64_t tag, const anynpu_completion& completion,
                   int64_t timeout_ms) {
  const auto added = pending_.insert(
      pending_.end(), {.is_send = message.is_send != 0,
                       .peer = message.peer,
                       .tag = tag,
                       .dtype = message.dtype,
                       .data = static_cast<std::byte*>(message.buffer.data),
                       .bytes = message.buffer.count * anynpu::size_of(message.dtype),
                       .completion = completion,
                       .timeout_ms = timeout_ms,
                       .deadline = deadline_after(timeout_ms),
                       .id = next_id_++});
  ++(message.peer == ANYNPU_ANY_SOURCE ? any_source_ : links_[message.peer].awaited);
  guard([&] {
    if (!added->is_send) return add_receive(added);
    if (auto departure = peers_.departure(message.peer, false)) throw Error(*departure);
    links_[message.peer].unsent.push_back(added);
  });
}

void Messages::add_receive(Handle receive) {
  auto early = early_.end();
  for (int peer = 0; peer < peers_.size() && !early_.empty(); ++peer) {
    if (receive->peer != peer && receive->peer != ANYNPU_ANY_SOURCE) continue;
    early = oldest(early_, receive->tag, peer, early);
  }
  if (early == early_.end()) {
    unmatched_.emplace(Key(receive->tag, receive->peer, receive->id), receive);
    return;
  }
  if (!claim(receive)) return;
  const int peer = std::get<1>(early->first);
  const auto& [packet, payload] = early->second;
  match(receive, peer, packet);
  if (packet.kind == Packet::Kind::kMessage) {
    std::ranges::copy(payload, receive->data);
    finish(receive);
  }
  early_.erase(early);
}

bool Messages::claim(Handle receive) {
  const anynpu_completion& completion = receive->completion;
  if (completion.claim == nullptr || completion.claim(completion.user) != 0) return true;
  finish(receive, Error(ANYNPU_ABORTED, "the receive was matched elsewhere"));
  return false;
}

// Ties a receive to its message, and accepts an offer.
void Messages::match(Handle receive, int peer, const Packet& packet) {
  Link& link = links_[peer];
  if (std::exchange(receive->peer, peer) == ANYNPU_ANY_SOURCE) {
    --any_source_;
    ++link.awaited;
  }
  const bool fits = packet.tag == kTransferTag ? packet.message_bytes == receive->bytes
                                               : packet.message_bytes <= receive->bytes;
  if (!fits || packet.dtype != receive->dtype) {
    const auto describe = [](anynpu_dtype dtype, size_t bytes) {
      return std::format("{}[{}]", name_of(dtype), bytes / anynpu::size_of(dtype));
    };
    fail(ANYNPU_MISMATCH, "the ranks disagree: {} sent {}{}; {} asked to receive {}{}",
         peers_.name(peer), describe(packet.dtype, packet.message_bytes), with_tag(packet.tag),
         peers_.name(peers_.rank()), describe(receive->dtype, receive->bytes),
         packet.message_bytes > receive->bytes ? ", which is too small" : "");
  }
  receive->bytes = packet.message_bytes;
  if (packet.kind == Packet::Kind::kOffer) {
    link.answers.push_back({.kind = Packet::Kind::kAccept, .id = packet.id});
    link.receiving.push_back(receive);
  }
}

bool Messages::advance() {
  bool moved = false;
  guard([&] {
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

bool Messages::write_to(int peer) {
  Link& link = links_[peer];
  bool wrote = false;
  const auto write = [&](const Packet& packet, const std::byte* payload) {
    if (!link.out.write(packet, payload)) return false;
    peers_.member(peer).mail_bell.ring();
    return wrote = true;
  };
  while (!link.answers.empty() && write(link.answers.front(), nullptr)) link.answers.pop_front();

  for (; !link.unsent.empty(); link.unsent.pop_front()) {
    const Handle send = link.unsent.front();
    const bool whole = send->bytes <= link.out.largest_payload();
    const Packet packet{.kind = whole ? Packet::Kind::kMessage : Packet::Kind::kOffer,
                        .dtype = send->dtype,
                        .tag = send->tag,
                        .id = send->id,
                        .message_bytes = send->bytes,
                        .payload_bytes = whole ? send->bytes : 0};
    if (!write(packet, send->data)) break;
    if (whole) {
      finish(send);
    } else {
      link.offered.emplace(send->id, send);
    }
  }

  for (int turn = 0; turn < kPacketsPerTurn && !link.sending.empty(); ++turn) {
    const Handle send = link.sending.front();
    const size_t bytes = std::min(send->bytes - send->moved, link.out.largest_payload());
    if (!write({.kind = Packet::Kind::kData, .payload_bytes = bytes}, send->data + send->moved)) {
      break;
    }
    link.streamed = true;
    send->moved += bytes;
    if (send->moved < send->bytes) continue;
    link.sending.pop_front();
    finish(send);
  }
  return wrote;
}

bool Messages::read_from(int peer) {
  Link& link = links_[peer];
  int turn = 0;
  // What nobody waits for stays in the ring, from where it needs one copy less.
  for (; turn < kPacketsPerTurn && !pending_.empty(); ++turn) {
    const std::optional<Packet> packet = link.in.peek();
    if (!packet) break;
    if (packet->kind == Packet::Kind::kAccept) {
      link.sending.push_back(link.offered.extract(packet->id).mapped());
    } else if (packet->kind == Packet::Kind::kData) {
      on_data(link, *packet);
    } else {
      on_arrival(peer, *packet);
    }
    if (link.in.consume(*packet)) peers_.notify_mailbox(peer);
  }
  return turn > 0;
}

void Messages::on_data(Link& link, const Packet& packet) {
  const Handle receive = link.receiving.front();
  link.in.read_payload(packet, receive->data + receive->moved);
  link.streamed = true;
  receive->moved += packet.payload_bytes;
  if (receive->moved < receive->bytes) return;
  link.receiving.pop_front();
  finish(receive);
}

void Messages::on_arrival(int peer, const Packet& packet) {
  Ring& ring = links_[peer].in;
  while (true) {
    const auto named = oldest(unmatched_, packet.tag, peer, unmatched_.end());
    const auto entry = oldest(unmatched_, packet.tag, ANYNPU_ANY_SOURCE, named);
    if (entry == unmatched_.end()) break;
    const Handle receive = unmatched_.extract(entry).mapped();
    if (!claim(receive)) continue;
    match(receive, peer, packet);
    if (packet.kind == Packet::Kind::kMessage) {
      ring.read_payload(packet, receive->data);
      finish(receive);
    }
    return;
  }
  Early early{.packet = packet, .payload = std::vector<std::byte>(packet.payload_bytes)};
  ring.read_payload(packet, early.payload.data());
  early_.emplace(Key(packet.tag, peer, next_id_++), std::move(early));
}

void Messages::audit(bool thorough) {
  guard([&] {
    check_departures(thorough);
    if (thorough) check_deadlines();
  });
}

// A receive that also waits elsewhere may have been served there, so it fails alone.
void Messages::give_up_on(Handle message, const Error& error) {
  const bool alone = message->completion.claim != nullptr &&
                     unmatched_.erase({message->tag, message->peer, message->id}) > 0;
  if (!alone) throw Error(error);
  finish(message, error);
}

void Messages::check_departures(bool probe) {
  int present = peers_.size();
  for (int peer = 0; peer < peers_.size(); ++peer) {
    if (links_[peer].awaited == 0 && any_source_ == 0) continue;
    const std::optional<Error> departure = peers_.departure(peer, probe);
    if (!departure) continue;
    // What it sent before it went still counts.
    while (read_from(peer)) {
    }
    // Others may yet serve an any-source receive, if this one left in good order.
    const bool left = peers_.has_left(peer);
    const bool last = --present == 1;
    if (links_[peer].awaited == 0 && left && !last) continue;
    for (auto next = pending_.begin(); next != pending_.end();) {
      const Handle message = next++;
      const bool hopeless = !left || (last && message->completion.claim == nullptr);
      if (message->peer == peer || (message->peer == ANYNPU_ANY_SOURCE && hopeless)) {
        give_up_on(message, *departure);
      }
    }
  }
}

void Messages::check_deadlines() {
  const auto now = Clock::now();
  for (auto next = pending_.begin(); next != pending_.end();) {
    const Handle message = next++;
    const bool any = message->peer == ANYNPU_ANY_SOURCE;
    if (!any && links_[message->peer].streamed) {
      message->deadline = deadline_after(message->timeout_ms);  // the peer is at work
    }
    if (now < message->deadline) continue;
    const std::string awaited =
        std::format("{} to {} a message{}", any ? "any rank" : peers_.name(message->peer),
                    message->is_send ? "receive" : "send", with_tag(message->tag));
    give_up_on(message, peers_.timeout(message->timeout_ms, awaited));
  }
  for (Link& link : links_) link.streamed = false;
}

}  // namespace anynpu::cpu
