#include "plugins/cpu/comm/peers.h"

#include <bit>
#include <ranges>

namespace anynpu::cpu {

void write_text(SharedText& to, std::string_view text) {
  *std::format_to_n(to.data(), to.size() - 1, "{}", text).out = '\0';
}

Peers::Peers(std::shared_ptr<Segment> segment, int rank, std::vector<int32_t> labels)
    : segment_(std::move(segment)), rank_(rank), labels_(std::move(labels)) {
  segment_->hold(rank_);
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
  crowded_ = size() > cpus;
}

int Peers::note_cpu() const {
  const int cpu = sched_getcpu();
  if (self().cpu.load(std::memory_order_relaxed) != cpu) {
    self().cpu.store(cpu, std::memory_order_relaxed);
  }
  return cpu;
}

std::string Peers::name(std::span<const int> ranks) const {
  return std::format("rank{} {}", ranks.size() == 1 ? "" : "s",
                     join(ranks | std::views::transform([&](int rank) { return label(rank); })));
}

void Peers::check() const {
  origin_.check();
  if (broken()) throw failure();
}

void Peers::announce(Presence presence) const {
  Presence present = Presence::kPresent;
  if (!self().presence.compare_exchange_strong(present, presence)) return;
  for (int rank = 0; rank < size(); ++rank) {
    member(rank).published_bell.ring();
    member(rank).released_bell.ring();
    notify_mailbox(rank);
  }
}

void Peers::leave() {
  announce(Presence::kLeft);
  break_with({ANYNPU_ABORTED, std::format("{} has destroyed the group", name(rank_))});
}

Error Peers::break_with(const Error& error) {
  const std::lock_guard lock(failure_mutex_);
  if (!failure_) {
    failure_ = error;
    broken_.store(true);
    self().failure_status = error.status();
    write_text(self().failure, error.what());
    announce(Presence::kFailed);
  }
  return *failure_;
}

Error Peers::timeout(int64_t milliseconds, std::string_view awaited) const {
  return {ANYNPU_TIMEOUT, std::format("{} timed out after {} ms waiting for {}", name(rank_),
                                      milliseconds, awaited)};
}

Error Peers::interruption() const {
  return {ANYNPU_INTERRUPTED, std::format("{} was interrupted", name(rank_))};
}

std::optional<Error> Peers::departure(int rank, bool probe) const {
  const Member& peer = member(rank);
  const bool unlocked =
      probe && peer.presence.load() == Presence::kPresent && !segment_->is_held(rank);
  // Read again: a rank that leaves in good order says so before it drops its lock.
  const Presence presence = peer.presence.load();
  if (presence == Presence::kFailed) {
    const anynpu_status status = peer.failure_status;
    const bool shared = status == ANYNPU_TIMEOUT || status == ANYNPU_MISMATCH;
    return Error(shared ? status : ANYNPU_PEER_FAILED, peer.failure.data());
  }
  if (presence == Presence::kLeft) {
    return Error(ANYNPU_PEER_FAILED, std::format("{} has left the group", name(rank)));
  }
  if (unlocked) {
    return Error(ANYNPU_PEER_FAILED, std::format("{} has exited or was killed", name(rank)));
  }
  return std::nullopt;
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

void Peers::notify_mailbox(int rank) const {
  member(rank).mail.fetch_add(1);
  member(rank).mail_bell.ring();
}

}  // namespace anynpu::cpu
