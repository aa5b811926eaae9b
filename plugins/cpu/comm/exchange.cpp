#include "plugins/cpu/comm/exchange.h"

#include <algorithm>
#include <vector>

#include "anynpu/types.h"
#include "plugins/cpu/comm/communicator.h"
#include "plugins/cpu/comm/digest.h"

namespace anynpu::cpu {

Request request_for(const anynpu_op& op, uint64_t layout) {
  const bool gathers = op.kind == ANYNPU_OP_ALL_GATHER_MATMUL;
  const Tensor& x = op.inputs[0];
  const int64_t width = gathers ? x.shape[1] : op.inputs[1].shape[1];
  return {
      .digest = digest_of(-1, op.kind, x.dtype, op.reduce, op.chunks, x.shape[0], width, layout),
      .describe = [&op] {
        std::string text(name_of(op.kind));
        if (op.kind != ANYNPU_OP_ALL_GATHER_MATMUL) {
          text += std::format(" {}", name_of(op.reduce));
        }
        text += std::format(" of {} @ {}", describe(op.inputs[0]), describe(op.inputs[1]));
        return op.chunks == 0 ? text : std::format("{} in {} chunks", text, op.chunks);
      }};
}

int rank_of(const anynpu_comm* comm) { return comm->peers->rank(); }
int size_of(const anynpu_comm* comm) { return comm->peers->size(); }

Exchange::Exchange(anynpu_comm* comm, Request request, const anynpu_call& call)
    : comm_(*comm),
      peers_(*comm->peers),
      request_(std::move(request)),
      call_(call),
      first_(comm->next_step) {
  peers_.check();
  peers_.note_cpu();
}

Exchange::~Exchange() {
  if (finished_ || peers_.broken()) return;
  peers_.break_with({ANYNPU_ABORTED, std::format("{} failed during {}", peers_.name(peers_.rank()),
                                                 request_.describe())});
}

Slot& Exchange::slot(int rank, int64_t step) const {
  return peers_.member(rank).slots[(first_ + step) % kDepth];
}

bool Exchange::has_published(int rank, int64_t step) const {
  return slot(rank, step).published.load() > first_ + step;
}

void Exchange::give_up(const Error& cause) {
  const Error first = peers_.break_with(cause);
  fail(first.status(), "{} failed: {}", request_.describe(), first.what());
}

// Any rank that is gone without having finished this exchange, awaited or not, dooms it.
std::optional<Error> Exchange::find_departure(bool probe) const {
  std::optional<Error> found;
  for (int rank = 0; rank < peers_.size(); ++rank) {
    std::optional<Error> departure = peers_.departure(rank, probe);
    if (!departure || peers_.member(rank).finished.load() > first_) continue;
    // One that left in good order may only be reacting to the real failure.
    if (!found || !peers_.has_left(rank)) found = std::move(departure);
  }
  return found;
}

template <typename Arrived>
void Exchange::wait_for(int rank, Bell Member::* bell, const Arrived& arrived) {
  const auto ready = [&] { return arrived(rank); };
  if (ready() || peers_.spin(rank, ready)) return;

  const auto deadline = deadline_after(call_.timeout_ms);
  auto audit = std::min(deadline, Clock::now() + kPollInterval);
  const auto woken = [&] { return ready() || peers_.broken() || find_departure(false); };
  while (true) {
    (peers_.member(rank).*bell).sleep_unless(woken, audit - Clock::now());
    const auto now = Clock::now();
    const auto departure = find_departure(now >= audit);
    // Asked second, because a peer may publish and then go.
    if (ready()) break;
    if (peers_.broken()) give_up(peers_.failure());
    if (departure) give_up(find_departure(true).value_or(*departure));
    if (now < audit) continue;
    if (call_.interrupted != nullptr && call_.interrupted(call_.user) != 0) {
      give_up(peers_.interruption());
    }
    if (now >= deadline) {
      std::vector<int> late;
      for (int peer = 0; peer < peers_.size(); ++peer) {
        if (peer == rank || !arrived(peer)) late.push_back(peer);
      }
      give_up(peers_.timeout(call_.timeout_ms, peers_.name(late)));
    }
    audit = std::min(deadline, now + kPollInterval);
  }
  peers_.note_cpu();
}

std::byte* Exchange::acquire() {
  // Ranks that disagree may never release what this rank waits for.
  if (published_ >= kDepth) agree();
  const uint64_t step = first_ + published_;
  if (step >= comm_.free_below + kDepth) {
    uint64_t lowest = step;
    for (int rank = 0; rank < peers_.size(); ++rank) {
      wait_for(rank, &Member::released_bell,
               [&](int peer) { return peers_.member(peer).released.load() + kDepth > step; });
      lowest = std::min(lowest, peers_.member(rank).released.load());
    }
    comm_.free_below = lowest;
  }
  return slot(peers_.rank(), published_).data.data();
}

void Exchange::publish() {
  Slot& mine = slot(peers_.rank(), published_);
  if (published_ == 0) {
    mine.digest = request_.digest;
    mine.balance = request_.balance;
    mine.longest = request_.longest;
    mine.factor = request_.factor;
  }
  mine.published.store(first_ + ++published_);
  peers_.self().published_bell.ring();
}

void Exchange::agree() {
  if (agreed_) return;
  bool same = true;
  uint64_t balance = 0;
  for (int rank = 0; rank < peers_.size(); ++rank) {
    wait_for(rank, &Member::published_bell, [&](int peer) { return has_published(peer, 0); });
    const Slot& theirs = slot(rank, 0);
    same = same && theirs.digest == request_.digest;
    balance += theirs.balance;
    longest_ = std::max(longest_, theirs.longest);
    comm_.factors[rank] = theirs.factor;
  }
  if (!same || balance != 0) report_disagreement();
  agreed_ = true;
  // Every rank has begun this exchange, so it is done with the earlier ones.
  comm_.free_below = std::max(comm_.free_below, first_);
}

// All ranks have seen the same requests and come here, where each spells out its own.
void Exchange::report_disagreement() {
  write_text(peers_.self().request, request_.describe());
  peers_.self().stated.store(true);
  peers_.self().published_bell.ring();

  using Faction = std::pair<std::string, std::vector<int>>;
  std::vector<Faction> factions;
  for (int rank = 0; rank < peers_.size(); ++rank) {
    wait_for(rank, &Member::published_bell,
             [&](int peer) { return peers_.member(peer).stated.load(); });
    const std::string text = peers_.member(rank).request.data();
    auto faction = std::ranges::find(factions, text, &Faction::first);
    if (faction == factions.end()) faction = factions.insert(faction, {text, {}});
    faction->second.push_back(rank);
  }
  std::string report = "the ranks disagree";
  for (const char* separator = ":"; const auto& [text, ranks] : factions) {
    report +=
        std::format("{} {} asked for {}", std::exchange(separator, ";"), peers_.name(ranks), text);
  }
  throw peers_.break_with({ANYNPU_MISMATCH, report});
}

const std::byte* Exchange::read(int rank, int64_t step) {
  agree();
  wait_for(rank, &Member::published_bell, [&](int peer) { return has_published(peer, step); });
  return slot(rank, step).data.data();
}

std::span<const void* const> Exchange::read_all(int64_t step) {
  for (int rank = 0; rank < peers_.size(); ++rank) comm_.slots[rank] = read(rank, step);
  return comm_.slots;
}

void Exchange::release(int64_t step) {
  agree();
  peers_.self().released.store(first_ + step + 1);
  peers_.self().released_bell.ring();
}

void Exchange::finish() {
  if (published_ == 0) {
    acquire();
    publish();
  }
  release(published_ - 1);
  comm_.next_step = first_ + published_;
  peers_.self().finished.store(comm_.next_step, std::memory_order_release);
  finished_ = true;
}

// A peer's offer stands until this rank has read it, because the peer's next exchange needs this
// rank too.
bool Exchange::offer(uint64_t key) {
  peers_.self().offer_key.store(key, std::memory_order_relaxed);
  peers_.self().offered.store(first_ + 1);
  peers_.self().published_bell.ring();

  const auto has_offered = [&](int peer) { return peers_.member(peer).offered.load() > first_; };
  bool unanimous = true;
  for (int rank = 0; rank < peers_.size() && unanimous; ++rank) {
    wait_for(rank, &Member::published_bell,
             [&](int peer) { return has_offered(peer) || has_published(peer, 0); });
    unanimous = has_offered(rank) && peers_.member(rank).offer_key.load() == key;
  }
  finished_ = true;
  return unanimous;
}

uint64_t Exchange::longest() {
  agree();
  return longest_;
}

std::span<const double> Exchange::factors() {
  agree();
  return comm_.factors;
}

}  // namespace anynpu::cpu
