#include "group/islands/mail.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include "group/islands/channels.h"

namespace anynpu::group {
namespace {

// A peer's thread holds back this long, as the caller will usually come to wait by itself.
constexpr Milliseconds kNap{1};
// From this size on, a payload gains more by being held back than the extra wake-up costs.
constexpr size_t kHeldBackBytes = 1 << 20;

std::span<std::byte> bytes_of(const Message& message) {
  return {static_cast<std::byte*>(message.buffer.data),
          message.buffer.count * size_of(message.dtype)};
}

}  // namespace

Mail::Mail(const Place& place, const Layout& layout, Link& link)
    : place_(place), layout_(layout), link_(link) {}

Mail::~Mail() {
  for (auto& [rank, peer] : peers_) peer.thread.join();
}

uint64_t Mail::post(const Message& message, Milliseconds timeout, MessageDone done, Claim claim) {
  Lock lock(mutex_);
  link_.check();
  const bool from_any = message.peer == ANYNPU_ANY_SOURCE;
  for (int rank = 0; from_any && rank < place_.size(); ++rank) {
    if (!layout_.is_mate(rank)) open(rank);
  }
  ++(from_any ? any_source_ : open(message.peer).letters);
  const uint64_t id = next_id_++;
  ticks_deserted_ = 0;
  letters_[id] = {message, timeout, Clock::now() + timeout, std::move(done), std::move(claim)};
  try {
    message.is_send != 0 ? start_send(id) : start_receive(id);
    for (auto& [rank, peer] : peers_) {
      if (!from_any && rank != message.peer) continue;
      check_end(peer);
      summon(peer);
    }
  } catch (const Error& error) {
    link_.fail(error);  // and so, soon, this message
  }
  deliver(lock);
  return id;
}

void Mail::withdraw(uint64_t id) {
  const Lock lock(mutex_);
  const auto letter = letters_.find(id);
  if (letter == letters_.end()) return;
  forget_receive(id, letter->second.message.tag);
  take(id);
}

Mail::Peer& Mail::open(int rank) {
  const auto [entry, is_new] = peers_.try_emplace(rank, link_, rank);
  Peer& peer = entry->second;
  if (is_new) {
    try {
      peer.thread = std::thread([this, &peer] { tend(peer); });
    } catch (...) {
      peers_.erase(entry);
      throw;
    }
    pthread_setname_np(peer.thread.native_handle(), "anynpu-mail");
  }
  return peer;
}

// ---- Matching ----

void Mail::start_send(uint64_t id) {
  Letter& letter = letters_.at(id);
  Peer& peer = peers_.at(letter.message.peer);
  const auto data = bytes_of(letter.message);
  const uint64_t number = peer.line.next_number();
  const bool is_small = data.size() <= Line::kMaxDataBytes;
  peer.line.send({.kind = is_small ? Frame::Kind::kMessage : Frame::Kind::kOffer,
                  .dtype = letter.message.dtype,
                  .tag = letter.message.tag,
                  .bytes = data.size(),
                  .number = number},
                 is_small ? data : data.first(0));
  if (!is_small) {
    peer.offered[number] = id;
    peer.held_back.push_back(number);
    if (data.size() < kHeldBackBytes || !peer.moving.empty()) release_payloads(peer);
  } else if (peer.line.will_arrive(number)) {
    finish(id);
  } else {
    peer.unconfirmed[number] = id;
  }
}

// A payload that starts once its receive is there goes out on this thread, which is faster than
// the transport's. But nobody reads an answer while waiting for another payload.
void Mail::release_payloads(Peer& peer) {
  for (const uint64_t number : std::exchange(peer.held_back, {})) {
    Letter& letter = letters_.at(peer.offered.at(number));
    letter.payload = link_.send(peer.rank, payload_channel(number), bytes_of(letter.message));
  }
}

void Mail::start_receive(uint64_t id) {
  const Letter& letter = letters_.at(id);
  const Message& message = letter.message;
  const auto [first, last] = early_.equal_range(message.tag);
  const auto early = std::find_if(first, last, [&](const auto& entry) {
    return message.peer == ANYNPU_ANY_SOURCE || message.peer == entry.second.peer;
  });
  if (early == last) {
    unmatched_.emplace(message.tag, id);
  } else if (!letter.claim || letter.claim()) {
    const Early found = std::move(early_.extract(early).mapped());
    match(id, peers_.at(found.peer), found.frame, found.data);
  }
}

void Mail::arrive(Peer& peer, const Frame& frame, std::span<const std::byte> data) {
  const auto [first, last] = unmatched_.equal_range(frame.tag);
  const auto receive = std::find_if(first, last, [&](const auto& entry) {
    const Letter& letter = letters_.at(entry.second);
    return letter.message.peer == ANYNPU_ANY_SOURCE ? letter.claim()
                                                    : letter.message.peer == peer.rank;
  });
  if (receive == last) {
    early_.emplace(frame.tag, Early{peer.rank, frame, {data.begin(), data.end()}});
  } else {
    match(unmatched_.extract(receive).mapped(), peer, frame, data);
  }
}

void Mail::match(uint64_t id, Peer& peer, const Frame& frame, std::span<const std::byte> data) {
  Letter& letter = letters_.at(id);
  Message& message = letter.message;
  if (std::exchange(message.peer, peer.rank) == ANYNPU_ANY_SOURCE) {
    letter.claim = nullptr;
    --any_source_;
    ++peer.letters;
  }
  const auto buffer = bytes_of(message);
  check_fits(frame.dtype, frame.bytes, message, place_.labels[peer.rank],
             place_.labels[place_.rank]);
  if (frame.kind == Frame::Kind::kMessage) {
    std::ranges::copy(data, buffer.begin());
    finish(id);
    return;
  }
  letter.payload = link_.receive(peer.rank, payload_channel(frame.number), buffer);
  peer.line.send({.kind = Frame::Kind::kAccept, .number = frame.number});
  release_payloads(peer);
  peer.moving.push_back(id);
  if (peer.awaited_frame != nullptr) peer.awaited_frame->request->wake();
}

void Mail::forget_receive(uint64_t id, int tag) {
  const auto [first, last] = unmatched_.equal_range(tag);
  const auto entry = std::find_if(first, last, [&](const auto& its) { return its.second == id; });
  if (entry != last) unmatched_.erase(entry);
}

// ---- Endings ----

Mail::Letters::node_type Mail::take(uint64_t id) {
  auto node = letters_.extract(id);
  const int peer = node.mapped().message.peer;
  --(peer == ANYNPU_ANY_SOURCE ? any_source_ : peers_.at(peer).letters);
  return node;
}

void Mail::finish(uint64_t id) {
  const auto node = take(id);
  endings_.push_back({std::move(node.mapped().done), node.mapped().message.peer});
}

void Mail::deliver(Lock& lock) {
  if (endings_.empty()) return;
  ++in_hand_;
  {
    const std::vector<Ending> endings = std::exchange(endings_, {});
    lock.unlock();
    for (const auto& [done, peer, error] : endings) done(peer, error);
  }
  lock.lock();
  --in_hand_;
  changed_.notify_all();
}

// What a peer sent before it went still counts; after that, nothing that needs it can end.
void Mail::check_end(const Peer& peer) {
  if (!peer.end) return;
  if (peer.letters > 0) throw Error(*peer.end);
  if (any_source_ == 0) return;
  const auto departure = link_.departure_of(peer.rank);
  // Others may yet serve an any-source receive, if this one left in good order.
  if (!departure || !departure->is_orderly) throw Error(*peer.end);
}

void Mail::audit() {
  const Lock lock(mutex_);
  bool is_deserted = any_source_ > 0;
  for (int rank = 0; rank < place_.size() && is_deserted; ++rank) {
    is_deserted = rank == place_.rank || link_.departure_of(rank);
  }
  // Not at once: their last messages may have yet to be matched.
  ticks_deserted_ = is_deserted ? ticks_deserted_ + 1 : 0;
  if (ticks_deserted_ > Link::kGraceTicks) {
    link_.fail(link_.departure_of(place_.rank == 0 ? 1 : 0)->error);
  }

  const auto now = Clock::now();
  for (const auto& [id, letter] : letters_) {
    // An any-source receive times out inside the island.
    if (now < letter.deadline || letter.claim) continue;
    link_.fail(message_timeout(letter.message, letter.timeout, place_));
    return;
  }
}

void Mail::fail_all(const Error& error) {
  Lock lock(mutex_);
  is_closed_ = true;
  for (auto& [rank, peer] : peers_) peer.summons.notify_one();
  // A thread that serves a peer may be inside one of the payloads' requests.
  changed_.wait(lock, [&] {
    return std::ranges::none_of(peers_, [](const auto& entry) { return entry.second.is_served; });
  });
  unmatched_.clear();
  while (!letters_.empty()) {
    const auto node = take(letters_.begin()->first);
    Letter& letter = node.mapped();
    if (letter.claim && !letter.claim()) continue;
    endings_.push_back({std::move(letter.done), letter.message.peer,
                        std::make_exception_ptr(Error(error.status(), error.what()))});
  }
  deliver(lock);
}

// ---- Waiting ----

bool Mail::needs_service(const Peer& peer) const {
  return !link_.is_broken() && !peer.end && (peer.letters > 0 || any_source_ > 0);
}

void Mail::summon(Peer& peer) {
  if (!needs_service(peer)) return;
  peer.was_used = true;
  if (std::exchange(peer.is_dormant, false)) peer.summons.notify_one();
}

void Mail::tend(Peer& peer) {
  Lock lock(mutex_);
  while (!is_closed_) {
    if (std::exchange(peer.was_used, false)) {
      if (!peer.is_urgent) peer.summons.wait_for(lock, kNap);
      while (needs_service(peer) && !peer.is_served) serve(peer, lock);
      peer.is_urgent = false;
    } else {
      peer.is_dormant = true;
      peer.summons.wait(lock, [&] { return !peer.is_dormant || is_closed_; });
    }
  }
}

// One wait, which ends at the next tick at the latest.
void Mail::serve(Peer& peer, Lock& lock) {
  peer.is_served = true;
  try {
    peer.moving.empty() ? take_frame(peer, lock) : finish_payload(peer, lock);
  } catch (...) {
    if (!lock) lock.lock();
    link_.fail(to_error(std::current_exception()));
  }
  peer.is_served = false;
  if (is_closed_) changed_.notify_all();
  deliver(lock);
}

void Mail::take_frame(Peer& peer, Lock& lock) {
  Transfer* incoming = peer.awaited_frame = peer.line.incoming();
  bool has_arrived = false;
  std::optional<Error> end;
  lock.unlock();
  try {
    if (incoming == nullptr) throw link_.loss_of(peer.rank, "the connection has ended");
    has_arrived = link_.try_wait(*incoming);
  } catch (const Error& error) {
    end = error;
  }
  lock.lock();
  peer.awaited_frame = nullptr;
  peer.end = end;
  check_end(peer);
  if (!has_arrived) return;

  const auto [frame, data] = peer.line.read();
  while (!peer.unconfirmed.empty() && peer.line.will_arrive(peer.unconfirmed.begin()->first)) {
    finish(peer.unconfirmed.extract(peer.unconfirmed.begin()).mapped());
  }
  if (frame.kind == Frame::Kind::kAccept) {
    release_payloads(peer);
    peer.moving.push_back(peer.offered.extract(frame.number).mapped());
  } else if (frame.kind != Frame::Kind::kWindow) {
    arrive(peer, frame, data);
  }
  peer.line.pop();
}

void Mail::finish_payload(Peer& peer, Lock& lock) {
  const uint64_t id = peer.moving.front();
  Transfer& payload = letters_.at(id).payload;
  lock.unlock();
  const bool is_done = link_.try_wait(payload);
  lock.lock();
  if (!is_done) return;
  peer.moving.pop_front();
  finish(id);
}

bool Mail::is_idle() {
  const Lock lock(mutex_);
  return letters_.empty() && in_hand_ == 0;
}

void Mail::progress(const std::function<bool()>& finished, Milliseconds at_most,
                    bool is_sole_source) {
  const auto until = Clock::now() + at_most;
  Lock lock(mutex_);
  while (!finished() && Clock::now() < until) {
    const auto sole = std::ranges::find_if(peers_, [&](const auto& entry) {
      return needs_service(entry.second) && entry.second.letters == letters_.size();
    });
    // A wait on the transport ends only at a tick, which is too coarse for a short `at_most`.
    if (is_sole_source && in_hand_ == 0 && at_most >= kPollInterval && sole != peers_.end() &&
        !sole->second.is_served) {
      serve(sole->second, lock);
      summon(sole->second);
      continue;
    }
    for (auto& [rank, peer] : peers_) {
      if (!needs_service(peer) || peer.is_served) continue;
      peer.is_urgent = peer.was_used = true;
      peer.is_dormant = false;
      peer.summons.notify_one();
    }
    changed_.wait_until(lock, until);
  }
}

void Mail::notify() {
  const Lock lock(mutex_);
  changed_.notify_all();
}

}  // namespace anynpu::group
