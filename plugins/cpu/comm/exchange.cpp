#include "plugins/cpu/comm/exchange.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "anynpu/types.h"
#include "plugins/cpu/comm/communicator.h"

namespace anynpu::cpu {

int rank_of(const anynpu_comm* comm) { return comm->peers->rank(); }
int size_of(const anynpu_comm* comm) { return comm->peers->size(); }

Exchange::Exchange(anynpu_comm* comm, const Signature& signature, const anynpu_call& call)
    : comm_(*comm),
      peers_(*comm->peers),
      signature_(signature),
      call_(call),
      first_(comm->next_step) {
  peers_.check();
  peers_.note_cpu();
}

Exchange::Exchange(anynpu_comm* comm, const Collective& collective, const anynpu_call& call)
    : Exchange(comm, signature_of(collective, comm->peers->place()), call) {
  collective_ = &collective;
  for (int rank = 0; rank < peers_.size(); ++rank) {
    const Span* part = part_for(collective, peers_.rank(), rank);
    if (part != nullptr) longest_ = std::max(longest_, bytes_of(*part, collective.dtype).size());
  }
}

Exchange::Exchange(const Op& op, const anynpu_call& call)
    : Exchange(op.comm, signature_of(op), call) {
  signature_.common.chunks = op.chunks;
}

Exchange::~Exchange() {
  if (finished_ || peers_.broken()) return;
  peers_.break_with(
      {ANYNPU_ABORTED, std::format("{} failed during {}", peers_.own_name(), describe_call())});
}

ExchangeSlot& Exchange::slot(int rank, int64_t step) const {
  return peers_.member(rank).slots[(first_ + step) % kDepth];
}

bool Exchange::has_published(int rank, int64_t step) const {
  return slot(rank, step).published.load() > first_ + step;
}

std::string Exchange::describe_call() const { return describe(signature_, peers_.place()); }

void Exchange::give_up(const Error& cause) {
  const Error first = peers_.break_with(cause);
  fail(first.status(), "{} failed: {}", describe_call(), first.what());
}

// Any rank that is gone without having finished this exchange, awaited or not, fails it.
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
void Exchange::wait_for(int rank, SharedCondition Member::* condition, const Arrived& arrived) {
  const auto ready = [&] { return arrived(rank); };
  if (ready() || peers_.spin(rank, ready)) return;

  const auto deadline = deadline_after(call_.timeout_ms);
  auto next_probe = std::min(deadline, Clock::now() + kPollInterval);
  const auto woken = [&] { return ready() || peers_.broken() || find_departure(false); };
  while (true) {
    (peers_.member(rank).*condition).sleep_unless(woken, next_probe - Clock::now());
    const auto now = Clock::now();
    const auto departure = find_departure(now >= next_probe);
    // Asked second, because a peer may publish and then go.
    if (ready()) break;
    if (peers_.broken()) give_up(peers_.failure());
    if (departure) give_up(find_departure(true).value_or(*departure));
    if (now < next_probe) continue;
    if (call_.interrupted != nullptr && call_.interrupted(call_.user) != 0) {
      give_up(peers_.interruption());
    }
    if (now >= deadline) {
      std::vector<int> late;
      for (int peer = 0; peer < peers_.size(); ++peer) {
        if (peer == rank || !arrived(peer)) late.push_back(peer);
      }
      give_up(timeout_error(call_.timeout_ms, name_ranks(late, peers_.place()), peers_.place()));
    }
    next_probe = std::min(deadline, now + kPollInterval);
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
      wait_for(rank, &Member::on_release,
               [&](int peer) { return peers_.member(peer).released.load() + kDepth > step; });
      lowest = std::min(lowest, peers_.member(rank).released.load());
    }
    comm_.free_below = lowest;
  }
  return slot(peers_.rank(), published_).data.data();
}

void Exchange::publish() {
  ExchangeSlot& mine = slot(peers_.rank(), published_);
  if (published_ == 0) {
    mine.digest = digest_ = signature_.common.digest();
    mine.balance = signature_.balance;
    mine.longest = longest_;
    mine.factor = collective_ != nullptr ? collective_->factor : 1;
  }
  mine.published.store(first_ + ++published_);
  peers_.self().on_publish.notify_all();
}

void Exchange::agree() {
  if (agreed_) return;
  bool same = true;
  uint64_t balance = 0;
  for (int rank = 0; rank < peers_.size(); ++rank) {
    wait_for(rank, &Member::on_publish, [&](int peer) { return has_published(peer, 0); });
    const ExchangeSlot& theirs = slot(rank, 0);
    same = same && theirs.digest == digest_;
    balance += theirs.balance;
    longest_ = std::max(longest_, theirs.longest);
    comm_.factors[rank] = theirs.factor;
  }
  if (!same || balance != 0) report_disagreement();
  agreed_ = true;
  // Every rank has begun this exchange, so it is done with the earlier ones.
  comm_.free_below = std::max(comm_.free_below, first_);
}

// All ranks have seen the same digests and come here. Nobody will read the data of step 0, so each
// rank replaces its own with its signature and its parts' lengths.
void Exchange::report_disagreement() {
  std::byte* mine = slot(peers_.rank(), 0).data.data();
  std::vector<int64_t> lengths(2 * peers_.place().labels.size());
  if (collective_ != nullptr) lengths = lengths_of(*collective_, peers_.place());
  std::memcpy(mine, &signature_, sizeof(Signature));
  std::ranges::copy(std::as_bytes(std::span(lengths)), mine + sizeof(Signature));
  peers_.self().has_signature.store(true);
  peers_.self().on_publish.notify_all();

  std::vector<Signature> signatures(peers_.size());
  std::vector<int64_t> all_lengths(lengths.size() * peers_.size());
  for (int rank = 0; rank < peers_.size(); ++rank) {
    wait_for(rank, &Member::on_publish,
             [&](int peer) { return peers_.member(peer).has_signature.load(); });
    const std::byte* theirs = slot(rank, 0).data.data();
    std::memcpy(&signatures[rank], theirs, sizeof(Signature));
    std::memcpy(&all_lengths[rank * lengths.size()], theirs + sizeof(Signature),
                std::span(lengths).size_bytes());
  }
  try {
    check_same_call(signatures, peers_.place());
    fail_lengths(*collective_, all_lengths, peers_.place());
  } catch (const Error& error) {
    throw peers_.break_with(error);
  }
}

const std::byte* Exchange::read(int rank, int64_t step) {
  agree();
  wait_for(rank, &Member::on_publish, [&](int peer) { return has_published(peer, step); });
  return slot(rank, step).data.data();
}

std::span<const void* const> Exchange::read_all(int64_t step) {
  for (int rank = 0; rank < peers_.size(); ++rank) comm_.slots[rank] = read(rank, step);
  return comm_.slots;
}

void Exchange::release(int64_t step) {
  agree();
  peers_.self().released.store(first_ + step + 1);
  peers_.self().on_release.notify_all();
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
  peers_.self().on_publish.notify_all();

  const auto has_offered = [&](int peer) { return peers_.member(peer).offered.load() > first_; };
  bool unanimous = true;
  for (int rank = 0; rank < peers_.size() && unanimous; ++rank) {
    wait_for(rank, &Member::on_publish,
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
