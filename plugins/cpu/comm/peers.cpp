#include "plugins/cpu/comm/peers.h"

#include <bit>

namespace anynpu::cpu {

Peers::Peers(std::shared_ptr<SharedSegment> segment, Place place)
    : segment_(std::move(segment)), place_(std::move(place)) {
  segment_->hold(rank());
  auto& allowed = self().allowed_cpus;
  if (sched_getaffinity(0, sizeof(allowed), reinterpret_cast<cpu_set_t*>(allowed.data())) != 0) {
    allowed.fill(~uint64_t{0});  // more CPUs than the mask has bits
  }
  self().presence.store(Presence::kPresent);
  ExitList<Peers>::add(this);
}

Peers::~Peers() { ExitList<Peers>::remove(this); }

void Peers::count_cpus() {
  int cpus = 0;
  for (size_t word = 0; word < self().allowed_cpus.size(); ++word) {
    uint64_t any = 0;
    for (int rank = 0; rank < size(); ++rank) any |= member(rank).allowed_cpus[word];
    cpus += std::popcount(any);
  }
  shares_cores_ = size() > cpus;
}

int Peers::note_cpu() const {
  const int cpu = sched_getcpu();
  if (self().cpu.load(std::memory_order_relaxed) != cpu) {
    self().cpu.store(cpu, std::memory_order_relaxed);
  }
  return cpu;
}

void Peers::check() const {
  origin_.check();
  if (broken()) throw failure();
}

void Peers::announce(Presence presence) const {
  Presence present = Presence::kPresent;
  if (!self().presence.compare_exchange_strong(present, presence)) return;
  for (int rank = 0; rank < size(); ++rank) {
    member(rank).on_publish.notify_all();
    member(rank).on_release.notify_all();
    wake_message_driver(rank);
  }
}

void Peers::leave() {
  announce(Presence::kLeft);
  break_with({ANYNPU_ABORTED, std::format("{} has destroyed the group", own_name())});
}

Error Peers::break_with(const Error& error) {
  const std::lock_guard lock(failure_mutex_);
  if (!failure_) {
    failure_ = error;
    broken_.store(true);
    self().failure_status = error.status();
    SharedText& text = self().failure;
    *std::format_to_n(text.data(), text.size() - 1, "{}", error.what()).out = '\0';
    announce(Presence::kFailed);
  }
  return *failure_;
}

Error Peers::interruption() const {
  return {ANYNPU_INTERRUPTED, std::format("{} was interrupted", own_name())};
}

std::optional<Error> Peers::departure(int rank, bool probe) const {
  const Member& peer = member(rank);
  const bool unlocked =
      probe && peer.presence.load() == Presence::kPresent && !segment_->is_held(rank);
  // Read again: a rank that leaves in good order says so before it drops its lock.
  const Presence presence = peer.presence.load();
  if (presence == Presence::kFailed) {
    const anynpu_status status = peer.failure_status;
    return Error(concerns_group(status) ? status : ANYNPU_PEER_FAILED, peer.failure.data());
  }
  if (presence != Presence::kLeft && !unlocked) return std::nullopt;
  return departure_error(place_.labels[rank],
                         presence == Presence::kLeft ? ANYNPU_PEER_LEFT : ANYNPU_PEER_LOST,
                         /*may_be_cut_off=*/false);
}

anynpu_peer_state Peers::state_of(int rank) const {
  const bool is_held = segment_->is_held(rank);  // first, as in departure()
  switch (member(rank).presence.load()) {
    case Presence::kLeft:
      return ANYNPU_PEER_LEFT;
    case Presence::kFailed:
      return is_held ? ANYNPU_PEER_BROKEN : ANYNPU_PEER_LEFT;
    default:
      return is_held ? ANYNPU_PEER_PRESENT : ANYNPU_PEER_LOST;
  }
}

void Peers::wake_message_driver(int rank) const {
  member(rank).message_events.fetch_add(1);
  member(rank).on_message.notify_all();
}

}  // namespace anynpu::cpu
