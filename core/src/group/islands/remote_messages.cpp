#include "group/islands/remote_messages.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include "group/islands/channels.h"

namespace anynpu::group {
namespace {

// A peer's thread waits this long before it serves the peer, because the caller usually will.
constexpr Milliseconds kTakeOverDelay{1};
// From this size on, a payload gains more by being held back than the extra wake-up costs.
constexpr size_t kHeldBackBytes = 1 << 20;

}  // namespace

RemoteMessages::RemoteMessages(const Place& place, const IslandLayout& layout, PeerMonitor& monitor)
    : place_(place), layout_(layout), monitor_(monitor) {}

RemoteMessages::~RemoteMessages() {
  for (auto& [rank, peer] : peers_) peer.thread.join();
}

uint64_t RemoteMessages::post(const Message& message, Milliseconds timeout, MessageDone done,
                              Claim claim) {
  Lock lock(mutex_);
  monitor_.check();
  const bool from_any = message.peer == ANYNPU_ANY_SOURCE;
  for (int rank = 0; from_any && rank < place_.size(); ++rank) {
    if (!layout_.is_local(rank)) open(rank);
  }
  if (!from_any) open(message.peer);
  ticks_without_senders_ = 0;
  PostedMessage& posted =
      matcher_.add({message, message.tag, timeout.count(), std::move(done), std::move(claim)});
  const uint64_t id = posted.id;
  try {
    message.is_send != 0 ? start_send(posted) : matcher_.start_receive(posted);
    for (auto& [rank, peer] : peers_) {
      if (!from_any && rank != message.peer) continue;
      check_departure(peer);
      request_thread(peer);
    }
  } catch (const Error& error) {
    monitor_.fail(error);  // the watching thread then calls fail_all()
  }
  report_ended(lock);
  return id;
}

void RemoteMessages::withdraw(uint64_t id) {
  Lock lock(mutex_);
  const auto entry = matcher_.posted().find(id);
  if (entry != matcher_.posted().end()) matcher_.finish_matched_elsewhere(entry->second);
  report_ended(lock);
}

RemoteMessages::RemotePeer& RemoteMessages::open(int rank) {
  const auto [entry, is_new] = peers_.try_emplace(rank, monitor_, rank);
  RemotePeer& peer = entry->second;
  if (is_new) {
    try {
      peer.thread = std::thread([this, &peer] { run_thread(peer); });
    } catch (...) {
      peers_.erase(entry);
      throw;
    }
    pthread_setname_np(peer.thread.native_handle(), "anynpu-remote");
  }
  return peer;
}

// ---- Starting ----

void RemoteMessages::start_send(PostedMessage& send) {
  RemotePeer& peer = peers_.at(send.message.peer);
  const MessageHeader header = send.header(FrameChannel::kMaxDataBytes);
  const uint64_t number = peer.frames.next_number();
  peer.frames.send(header, send.data().first(header.payload_bytes()));
  if (header.kind == MessageHeader::Kind::kOffer) {
    peer.held_back.push_back(send.id);
    if (header.bytes < kHeldBackBytes || !peer.moving.empty()) release_payloads(peer);
  } else if (peer.frames.will_arrive(number)) {
    matcher_.finish(send);
  } else {
    peer.unconfirmed[number] = send.id;
  }
}

void RemoteMessages::accept_offer(PostedMessage& receive, uint64_t offer_id) {
  RemotePeer& peer = peers_.at(receive.message.peer);
  payloads_[receive.id] = monitor_.receive(peer.rank, payload_channel(offer_id), receive.data());
  peer.frames.send({.kind = MessageHeader::Kind::kAccept, .id = offer_id});
  release_payloads(peer);
  peer.moving.push_back(receive.id);
  if (peer.awaited_frame != nullptr) peer.awaited_frame->operation->wake();
}

// A payload that is held back until its receive has started goes out on this thread, which is
// faster than the transport's. But none may be held while this rank waits for another payload,
// because meanwhile nobody reads the peer's kAccept.
void RemoteMessages::release_payloads(RemotePeer& peer) {
  for (const uint64_t id : std::exchange(peer.held_back, {})) {
    payloads_[id] = monitor_.send(peer.rank, payload_channel(id), matcher_.posted().at(id).data());
  }
}

// ---- Ending ----

void RemoteMessages::report_ended(Lock& lock) {
  auto ended = matcher_.take_ended();
  if (ended.empty()) return;
  ++reporting_threads_;
  lock.unlock();
  for (const EndedMessage& message : ended) message.report();
  ended.clear();  // what the callbacks hold is also freed without the lock
  lock.lock();
  --reporting_threads_;
  changed_.notify_all();
}

// What a peer sent before it went still counts; after that, nothing that needs it can end.
void RemoteMessages::check_departure(const RemotePeer& peer) {
  if (!peer.departure) return;
  if (matcher_.count_for(peer.rank) > 0) throw Error(*peer.departure);
  if (!has_any_source()) return;
  const auto departure = monitor_.departure_of(peer.rank);
  // Others may yet serve an any-source receive, if this one left in good order.
  if (!departure || !departure->is_orderly) throw Error(*peer.departure);
}

void RemoteMessages::check_deadlines() {
  const Lock lock(mutex_);
  bool has_no_sender = has_any_source();
  for (int rank = 0; rank < place_.size() && has_no_sender; ++rank) {
    has_no_sender = rank == place_.rank || monitor_.departure_of(rank);
  }
  // The failure comes after a grace time: the peers' last messages may have yet to be matched.
  ticks_without_senders_ = has_no_sender ? ticks_without_senders_ + 1 : 0;
  if (ticks_without_senders_ > PeerMonitor::kGraceTicks) {
    monitor_.fail(monitor_.departure_of(place_.rank == 0 ? 1 : 0)->error);
  }

  const auto now = Clock::now();
  for (const auto& [id, posted] : matcher_.posted()) {
    // An any-source receive times out inside the island.
    if (now < posted.deadline || posted.claim) continue;
    monitor_.fail(message_timeout(posted.message, posted.timeout_ms, place_));
    return;
  }
}

void RemoteMessages::fail_all(const Error& error) {
  Lock lock(mutex_);
  is_closed_ = true;
  for (auto& [rank, peer] : peers_) peer.wake_up.notify_one();
  // A thread that serves a peer may be waiting for one of the payloads.
  changed_.wait(lock, [&] {
    return std::ranges::none_of(peers_, [](const auto& entry) { return entry.second.is_served; });
  });
  payloads_.clear();
  matcher_.fail_all(error);
  report_ended(lock);
}

// ---- Waiting ----

bool RemoteMessages::needs_service(const RemotePeer& peer) const {
  return !monitor_.is_broken() && !peer.departure &&
         (matcher_.count_for(peer.rank) > 0 || has_any_source());
}

// Has the peer's own thread serve it, unless a caller of progress() soon does.
void RemoteMessages::request_thread(RemotePeer& peer) {
  if (!needs_service(peer)) return;
  peer.was_used = true;
  if (std::exchange(peer.is_asleep, false)) peer.wake_up.notify_one();
}

void RemoteMessages::run_thread(RemotePeer& peer) {
  Lock lock(mutex_);
  while (!is_closed_) {
    if (std::exchange(peer.was_used, false)) {
      if (!peer.is_urgent) peer.wake_up.wait_for(lock, kTakeOverDelay);
      while (needs_service(peer) && !peer.is_served) serve(peer, lock);
      peer.is_urgent = false;
    } else {
      peer.is_asleep = true;
      peer.wake_up.wait(lock, [&] { return !peer.is_asleep || is_closed_; });
    }
  }
}

// One wait, which ends at the next tick at the latest.
void RemoteMessages::serve(RemotePeer& peer, Lock& lock) {
  peer.is_served = true;
  try {
    peer.moving.empty() ? take_frame(peer, lock) : finish_payload(peer, lock);
  } catch (...) {
    if (!lock) lock.lock();
    monitor_.fail(to_error(std::current_exception()));
  }
  peer.is_served = false;
  if (is_closed_) changed_.notify_all();
  report_ended(lock);
}

void RemoteMessages::take_frame(RemotePeer& peer, Lock& lock) {
  Transfer* incoming = peer.awaited_frame = peer.frames.incoming();
  bool has_arrived = false;
  std::optional<Error> departure;
  lock.unlock();
  try {
    if (incoming == nullptr) throw monitor_.loss_of(peer.rank, "the connection has ended");
    has_arrived = monitor_.try_wait(*incoming);
  } catch (const Error& error) {
    departure = error;
  }
  lock.lock();
  peer.awaited_frame = nullptr;
  peer.departure = departure;
  check_departure(peer);
  if (!has_arrived) return;

  const auto [header, data] = peer.frames.read();
  while (!peer.unconfirmed.empty() && peer.frames.will_arrive(peer.unconfirmed.begin()->first)) {
    matcher_.finish(matcher_.posted().at(peer.unconfirmed.begin()->second));
    peer.unconfirmed.erase(peer.unconfirmed.begin());
  }
  if (header.kind == MessageHeader::Kind::kAccept) {
    release_payloads(peer);
    peer.moving.push_back(header.id);
  } else if (header.kind != MessageHeader::Kind::kOwner) {
    matcher_.arrive(peer.rank, header, [&](std::byte* to) { std::ranges::copy(data, to); });
  }
  peer.frames.pop();
}

void RemoteMessages::finish_payload(RemotePeer& peer, Lock& lock) {
  const uint64_t id = peer.moving.front();
  Transfer& payload = payloads_.at(id);
  lock.unlock();
  const bool is_done = monitor_.try_wait(payload);
  lock.lock();
  if (!is_done) return;
  peer.moving.pop_front();
  payloads_.erase(id);
  matcher_.finish(matcher_.posted().at(id));
}

bool RemoteMessages::is_idle() {
  const Lock lock(mutex_);
  return matcher_.count() == 0 && reporting_threads_ == 0;
}

void RemoteMessages::progress(const std::function<bool()>& finished, Milliseconds at_most,
                              bool is_sole_source) {
  const auto until = Clock::now() + at_most;
  Lock lock(mutex_);
  while (!finished() && Clock::now() < until) {
    const auto sole = std::ranges::find_if(peers_, [&](const auto& entry) {
      return needs_service(entry.second) && matcher_.count_for(entry.first) == matcher_.count();
    });
    // A wait on the transport ends only at a tick, which is too coarse for a short `at_most`.
    if (is_sole_source && reporting_threads_ == 0 && at_most >= kPollInterval &&
        sole != peers_.end() && !sole->second.is_served) {
      serve(sole->second, lock);
      request_thread(sole->second);
      continue;
    }
    for (auto& [rank, peer] : peers_) {
      if (!needs_service(peer) || peer.is_served) continue;
      peer.is_urgent = peer.was_used = true;
      peer.is_asleep = false;
      peer.wake_up.notify_one();
    }
    changed_.wait_until(lock, until);
  }
}

void RemoteMessages::notify() {
  const Lock lock(mutex_);
  changed_.notify_all();
}

}  // namespace anynpu::group
