#include "plugins/cpu/comm/table.h"

#include <cstring>
#include <memory>
#include <numeric>
#include <vector>

#include "anynpu/plugin_support.h"
#include "plugins/cpu/comm/collectives.h"
#include "plugins/cpu/comm/communicator.h"
#include "plugins/cpu/comm/exchange.h"
#include "plugins/cpu/comm/rendezvous.h"

namespace anynpu::cpu {
namespace {

void check_size(int size) {
  if (size < 1 || size > SharedSegment::kMaxRanks) {
    fail(ANYNPU_INVALID_ARGUMENT, "a group has {} ranks on one host; expected 1 to {}", size,
         SharedSegment::kMaxRanks);
  }
}

void partition(const anynpu_comm_config* config, int32_t* island) {
  find_islands(*config, {island, static_cast<size_t>(config->size)});
}

void create(const anynpu_comm_config* config, anynpu_comm** result) {
  check_size(config->size);
  if (config->rank < 0 || config->rank >= config->size) {
    fail(ANYNPU_INVALID_ARGUMENT, "rank is {}; expected 0 to {}", config->rank, config->size - 1);
  }
  auto comm = std::make_unique<anynpu_comm>(attach(*config));
  const anynpu_call call{.threads = 1, .timeout_ms = config->timeout_ms};
  Exchange(comm.get(), Signature{{.family = Signature::Family::kNewGroup}}, call).finish();
  comm->peers->count_cpus();
  *result = comm.release();
}

void create_all(int32_t size, const int32_t* /*devices*/, int64_t /*timeout_ms*/,
                anynpu_comm** results) {
  check_size(size);
  const auto segment = std::make_shared<SharedSegment>(size);
  std::vector<int32_t> labels(size);
  std::iota(labels.begin(), labels.end(), 0);
  std::vector<std::unique_ptr<anynpu_comm>> comms(size);
  for (int rank = 0; rank < size; ++rank) {
    comms[rank] =
        std::make_unique<anynpu_comm>(std::make_shared<Peers>(segment, Place{rank, labels}));
  }
  for (int rank = 0; rank < size; ++rank) {
    comms[rank]->peers->count_cpus();
    results[rank] = comms[rank].release();
  }
}

void destroy(anynpu_comm* comm) {
  // A forked child has neither the thread nor the right to speak for the rank.
  if (!comm->peers->inherited()) delete comm;
}

void abort_comm(anynpu_comm* comm, const char* reason) {
  Peers& peers = *comm->peers;
  if (peers.inherited()) return;
  peers.break_with(
      {ANYNPU_ABORTED, std::format("{} aborted the group: {}", peers.own_name(),
                                   reason != nullptr ? reason : "no reason was given")});
}

// A peer that has left in good order is no error until something needs it.
void async_error(anynpu_comm* comm) {
  const Peers& peers = *comm->peers;
  peers.check();
  for (int rank = 0; rank < peers.size(); ++rank) {
    const auto departure = peers.departure(rank, rank != peers.rank());
    if (departure && !peers.has_left(rank)) throw Error(*departure);
  }
}

void peer_state(anynpu_comm* comm, int32_t rank, anynpu_peer_state* state) {
  *state = comm->peers->state_of(rank);
}

bool supports(anynpu_comm* /*comm*/, anynpu_collective_kind kind, anynpu_dtype dtype,
              anynpu_reduce_op reduce, int32_t /*uneven*/) {
  return supports_collective(kind, dtype, reduce);
}

void launch(anynpu_comm* comm, const anynpu_collective* collective, const anynpu_call* call) {
  // An older host's collective ends before `detail`.
  const bool has_detail = support::host == nullptr || support::host->abi_minor >= 2;
  Collective whole{};
  std::memcpy(&whole, collective, has_detail ? sizeof(whole) : offsetof(Collective, detail));
  run_collective(comm, whole, *call);
}

void transfer(anynpu_comm* comm, const anynpu_message* messages, size_t count,
              const anynpu_call* call) {
  comm->messages->transfer({messages, count}, *call);
}

void post(anynpu_comm* comm, const anynpu_message* message, const anynpu_completion* completion,
          int64_t timeout_ms) {
  comm->messages->post(*message, *completion, timeout_ms);
}

void progress(anynpu_comm* comm, int (*finished)(void*), void* user, int64_t wait_ms) {
  comm->messages->progress([=] { return finished(user) != 0; }, wait_ms);
}

void offer(anynpu_comm* comm, uint64_t key, const anynpu_call* call, int32_t* unanimous) {
  Exchange exchange(comm, signature_of_offer(key), *call);
  *unanimous = exchange.offer(key) ? 1 : 0;
}

}  // namespace

const anynpu_comm_table& comm_table() {
  using support::guarded;
  static constexpr anynpu_comm_table kTable{
      .size = sizeof(anynpu_comm_table),
      .partition = guarded<partition>,
      .create = guarded<create>,
      .create_all = guarded<create_all>,
      .destroy = guarded<destroy>,
      .abort = guarded<abort_comm>,
      .async_error = guarded<async_error>,
      .supports = support::guarded_query<supports>,
      .launch = guarded<launch>,
      .transfer = guarded<transfer>,
      .post = guarded<post>,
      .progress = guarded<progress>,
      .offer = guarded<offer>,
      .peer_state = guarded<peer_state>,
  };
  return kTable;
}

}  // namespace anynpu::cpu
