#include "group/islands/phases.h"

#include <utility>

#include "anynpu/ops.h"
#include "anynpu/workspace.h"

namespace anynpu::group {
namespace {

// Each message that ends renews the call's deadline.
constexpr size_t kMaxMessageBytes = 32 << 20;
// The island's deadline is later than the monitor's, because only the monitor can tell who is late.
constexpr std::chrono::seconds kLocalDeadlineMargin{10};

class TransportPhase : public Phase {
 protected:
  TransportPhase(const IslandCall& island_call, int channel, CollectiveCopy call)
      : island_call_(island_call),
        layout_(island_call.layout),
        call_(std::move(call)),
        dtype_(call_.head.dtype),
        workspace_(island_call.context),
        channel_(channel) {}

  void start_send(int peer, const Span& part, anynpu_dtype dtype) {
    for (const auto bytes : messages_of(part, dtype)) {
      sends_.push_back(island_call_.monitor.send(peer, channel_, bytes));
    }
  }
  void start_receive(int peer, const Span& part, anynpu_dtype dtype) {
    for (const auto bytes : messages_of(part, dtype)) {
      receives_.push_back(island_call_.monitor.receive(peer, channel_, bytes));
    }
  }
  void wait_for_sends() { wait_for(sends_); }
  void wait_for_receives() { wait_for(receives_); }

  Span scratch(size_t count, anynpu_dtype dtype) {
    return {workspace_.allocate(count * size_of(dtype)), count};
  }

  // The parts of the ranks that the island's members represent in a round.
  [[nodiscard]] std::vector<Span> parts_in(int round, const std::vector<Span>& parts) const {
    std::vector<Span> chosen(layout_.local_members().size());
    for (int local_rank = 0; local_rank < std::ssize(chosen); ++local_rank) {
      if (const int represented = layout_.represented_rank(round, local_rank); represented >= 0)
        chosen[local_rank] = parts[represented];
    }
    return chosen;
  }
  [[nodiscard]] bool is_alone() const { return layout_.local_members().size() == 1; }
  [[nodiscard]] int local_rank() const { return layout_.local_rank_of(layout_.rank()); }
  [[nodiscard]] int own_island() const { return layout_.island_of(layout_.rank()); }
  [[nodiscard]] int island_count() const { return static_cast<int>(layout_.islands().size()); }

  IslandCall island_call_;
  const IslandLayout& layout_;
  CollectiveCopy call_;
  anynpu_dtype dtype_;

 private:
  static std::vector<std::span<std::byte>> messages_of(const Span& part, anynpu_dtype dtype) {
    const std::span whole = bytes_of(part, dtype);
    std::vector<std::span<std::byte>> messages;
    for (size_t start = 0; start < whole.size(); start += kMaxMessageBytes) {
      messages.push_back(whole.subspan(start, std::min(kMaxMessageBytes, whole.size() - start)));
    }
    return messages;
  }

  void wait_for(std::vector<Transfer>& transfers) {
    for (Transfer& transfer : transfers) island_call_.monitor.wait(transfer, island_call_.context);
    transfers.clear();
  }

  Workspace workspace_;  // outlives the transfers
  int channel_;
  std::vector<Transfer> sends_;
  std::vector<Transfer> receives_;
};

class ReduceScatter final : public TransportPhase {
 public:
  ReduceScatter(const IslandCall& island_call, int channel, CollectiveCopy call,
                const std::vector<double>& factors)
      : TransportPhase(island_call, channel, std::move(call)),
        op_(call_.head.reduce),
        factors_(factors),
        partials_(island_count()) {
    for (int island = 0; island < island_count(); ++island) {
      if (island == own_island()) continue;
      partials_[island] = scratch(call_.recv[0].count, partial_dtype(island));
      start_receive(layout_.proxy_for(layout_.rank(), island), partials_[island],
                    partial_dtype(island));
    }
  }

  // The island's own round comes last, while the others' results are under way.
  void send() override {
    for (int round = 1; round < layout_.rounds(); ++round) {
      const Span partial = reduce_locally(parts_in(round, call_.send));
      if (partial.count != 0)
        start_send(layout_.own_represented_rank(round), partial, partial_dtype(own_island()));
    }
    partials_[own_island()] = reduce_locally(parts_in(0, call_.send));
  }

  void finish() override {
    wait_for_receives();
    anynpu_dtype common = dtype_;
    for (int island = 0; island < island_count(); ++island) {
      if (partial_dtype(island) != dtype_) common = partial_dtype(island);
    }
    std::vector<Tensor> inputs;
    for (int island = 0; island < island_count(); ++island) {
      const Tensor partial = as_tensor(partials_[island], partial_dtype(island));
      inputs.push_back(partial.dtype == common
                           ? partial
                           : as_tensor(scratch(partials_[island].count, common), common));
      if (partial.dtype != common) copy(partial, inputs.back(), island_call_.context);
    }
    const double ranks = layout_.size();
    eltwise(inputs, as_tensor(call_.recv[0], dtype_), op_ == ANYNPU_PREMUL_SUM ? ANYNPU_SUM : op_,
            std::span(&ranks, op_ == ANYNPU_AVG ? 1 : 0), island_call_.context);
    wait_for_sends();
  }

 private:
  // A partial result that is not exact stays wide, so that the whole is rounded once.
  [[nodiscard]] anynpu_dtype partial_dtype(int island) const {
    const bool is_input = layout_.islands()[island].size() == 1 && op_ != ANYNPU_PREMUL_SUM;
    return is_input || op_ == ANYNPU_MIN || op_ == ANYNPU_MAX ? dtype_ : widened(dtype_);
  }

  // Each member gets the island's reduction of its part.
  Span reduce_locally(const std::vector<Span>& parts) {
    const bool premultiplies = op_ == ANYNPU_PREMUL_SUM;
    if (total_count(parts) == 0 || (is_alone() && !premultiplies)) return parts[local_rank()];
    const anynpu_dtype wide = partial_dtype(own_island());
    const Span partial = scratch(parts[local_rank()].count, wide);
    Collective local = call_.head;
    local.reduce = op_ == ANYNPU_AVG ? ANYNPU_SUM : op_;
    local.send = parts.data();
    local.recv = &partial;
    if (wide == dtype_) {
      island_call_.run_locally(local);
      return partial;
    }

    Workspace temporary(island_call_.context);
    const auto shares =
        back_to_back(std::vector(parts.size(), partial), dtype_,
                     temporary.allocate(parts.size() * partial.count * size_of(dtype_)));
    island_call_.run_locally(
        {.kind = ANYNPU_ALL_TO_ALL, .dtype = dtype_, .send = parts.data(), .recv = shares.data()});
    std::vector<Tensor> inputs;
    std::vector<double> factors;
    for (const int member : layout_.local_members()) {
      inputs.push_back(as_tensor(shares[layout_.local_rank_of(member)], dtype_));
      if (premultiplies) factors.push_back(factors_[member]);
    }
    eltwise(inputs, as_tensor(partial, wide), premultiplies ? ANYNPU_SUM : local.reduce, factors,
            island_call_.context);
    return partial;
  }

  anynpu_reduce_op op_;
  const std::vector<double>& factors_;
  std::vector<Span> partials_;  // of this rank's part, from each island
};

class AllGather final : public TransportPhase {
 public:
  AllGather(const IslandCall& island_call, int channel, CollectiveCopy call)
      : TransportPhase(island_call, channel, std::move(call)) {
    for (int round = 1; round < layout_.rounds(); ++round) {
      const int represented = layout_.own_represented_rank(round);
      if (represented >= 0) start_receive(represented, call_.recv[represented], dtype_);
    }
  }

  // Each island sends to a different one first, so that no island gets all the first messages.
  void send() override {
    for (int step = 1; step < island_count(); ++step) {
      const int island = (own_island() + step) % island_count();
      start_send(layout_.proxy_for(layout_.rank(), island), call_.send[0], dtype_);
    }
  }

  void finish() override {
    share(parts_in(0, call_.recv), call_.send[0]);
    wait_for_receives();
    for (int round = 1; round < layout_.rounds(); ++round) {
      const auto parts = parts_in(round, call_.recv);
      share(parts, parts[local_rank()]);
    }
    wait_for_sends();
  }

 private:
  void share(const std::vector<Span>& parts, const Span& own) {
    if (is_alone()) return copy_parts(parts, {&own, 1}, dtype_, island_call_.context);
    island_call_.run_locally(
        {.kind = ANYNPU_ALL_GATHER, .dtype = dtype_, .send = &own, .recv = parts.data()});
  }
};

class Broadcast final : public TransportPhase {
 public:
  Broadcast(const IslandCall& island_call, int channel, CollectiveCopy call)
      : TransportPhase(island_call, channel, std::move(call)),
        root_(call_.head.root),
        node_((own_island() - layout_.island_of(root_) + island_count()) % island_count()) {
    if (node_ != 0 && is_leader()) start_receive(leader_of((node_ - 1) / 2), call_.recv[0], dtype_);
  }

  void send() override {
    if (node_ == 0) pass_on();
  }

  void finish() override {
    wait_for_receives();
    if (node_ != 0) pass_on();
    if (!is_alone()) {
      island_call_.run_locally({.kind = ANYNPU_BROADCAST,
                                .dtype = dtype_,
                                .root = layout_.local_rank_of(leader_of(node_)),
                                .recv = call_.recv.data()});
    }
    wait_for_sends();
  }

 private:
  // The rank that receives and passes on the data for a node's island.
  [[nodiscard]] int leader_of(int node) const {
    return node == 0 ? root_
                     : layout_.islands()[(layout_.island_of(root_) + node) % island_count()][0];
  }
  [[nodiscard]] bool is_leader() const { return leader_of(node_) == layout_.rank(); }

  void pass_on() {
    for (const int child : {(2 * node_) + 1, (2 * node_) + 2}) {
      if (child < island_count() && is_leader())
        start_send(leader_of(child), call_.recv[0], dtype_);
    }
  }

  int root_;
  int node_;  // this island's place in the tree
};

class Pairwise final : public TransportPhase {
 public:
  Pairwise(const IslandCall& island_call, int channel, CollectiveCopy call, size_t skipped_bytes)
      : TransportPhase(island_call, channel, std::move(call)), skipped_bytes_(skipped_bytes) {
    for_remote_parts(part_from,
                     [&](int peer, const Span& part) { start_receive(peer, part, dtype_); });
  }

  void send() override {
    for_remote_parts(part_for, [&](int peer, const Span& part) { start_send(peer, part, dtype_); });
  }

  void finish() override {
    if (!has_root(call_.head.kind) || layout_.is_local(call_.head.root)) {
      CollectiveCopy local = call_;
      local.head.root = has_root(call_.head.kind) ? layout_.local_rank_of(call_.head.root) : 0;
      for (auto* parts : {&local.send, &local.recv}) {
        if (std::ssize(*parts) == layout_.size()) *parts = parts_in(0, *parts);
      }
      is_alone() ? copy_parts(local.recv, local.send, dtype_, island_call_.context)
                 : island_call_.run_locally(local.collective());
    }
    wait_for_receives();
    wait_for_sends();
  }

 private:
  template <typename Body>
  void for_remote_parts(decltype(&part_for) part_of, const Body& body) {
    for (int step = 1; step < layout_.size(); ++step) {
      const int peer = (layout_.rank() + step) % layout_.size();
      const Span* part =
          layout_.is_local(peer) ? nullptr : part_of(call_.collective(), layout_.rank(), peer);
      if (part != nullptr && part->count * size_of(dtype_) > skipped_bytes_) body(peer, *part);
    }
  }

  size_t skipped_bytes_;
};

}  // namespace

void IslandCall::run_locally(const Collective& collective) const {
  Context extended = context;
  extended.timeout += kLocalDeadlineMargin;
  local.run(collective, extended);
  monitor.note_step();
}

std::unique_ptr<Phase> reduce_scatter_phase(const IslandCall& island_call, int channel,
                                            CollectiveCopy call,
                                            const std::vector<double>& factors) {
  return std::make_unique<ReduceScatter>(island_call, channel, std::move(call), factors);
}
std::unique_ptr<Phase> all_gather_phase(const IslandCall& island_call, int channel,
                                        CollectiveCopy call) {
  return std::make_unique<AllGather>(island_call, channel, std::move(call));
}
std::unique_ptr<Phase> broadcast_phase(const IslandCall& island_call, int channel,
                                       CollectiveCopy call) {
  return std::make_unique<Broadcast>(island_call, channel, std::move(call));
}
std::unique_ptr<Phase> pairwise_phase(const IslandCall& island_call, int channel,
                                      CollectiveCopy call, size_t skipped_bytes) {
  return std::make_unique<Pairwise>(island_call, channel, std::move(call), skipped_bytes);
}

}  // namespace anynpu::group
