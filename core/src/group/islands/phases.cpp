#include "group/islands/phases.h"

#include <utility>

#include "anynpu/ops.h"
#include "anynpu/workspace.h"

namespace anynpu::group {
namespace {

// Each message that ends renews the call's deadline.
constexpr size_t kMaxMessageBytes = 32 << 20;
// The link times a call out, because it can tell who is late; the island's own deadline is a spare.
constexpr std::chrono::seconds kLocalDeadlineMargin{10};

class LinkPhase : public Phase {
 protected:
  LinkPhase(const Voyage& voyage, int channel, Rewritten call)
      : voyage_(voyage),
        layout_(voyage.layout),
        call_(std::move(call)),
        dtype_(call_.head.dtype),
        workspace_(voyage.context),
        channel_(channel) {}

  void start_send(int peer, const Span& part, anynpu_dtype dtype) {
    for (const auto bytes : messages_of(part, dtype)) {
      sends_.push_back(voyage_.link.send(peer, channel_, bytes));
    }
  }
  void start_receive(int peer, const Span& part, anynpu_dtype dtype) {
    for (const auto bytes : messages_of(part, dtype)) {
      receives_.push_back(voyage_.link.receive(peer, channel_, bytes));
    }
  }
  void wait_for_sends() { wait_for(sends_); }
  void wait_for_receives() { wait_for(receives_); }

  Span scratch(size_t count, anynpu_dtype dtype) {
    return {workspace_.allocate(count * size_of(dtype)), count};
  }

  // The parts of the ranks that the mates stand for in a round.
  [[nodiscard]] std::vector<Span> parts_in(int round, const std::vector<Span>& parts) const {
    std::vector<Span> chosen(layout_.mates().size());
    for (int seat = 0; seat < std::ssize(chosen); ++seat) {
      if (const int client = layout_.client(round, seat); client >= 0) chosen[seat] = parts[client];
    }
    return chosen;
  }
  [[nodiscard]] bool is_alone() const { return layout_.mates().size() == 1; }
  [[nodiscard]] int seat() const { return layout_.seat_of(layout_.rank()); }
  [[nodiscard]] int home() const { return layout_.island_of(layout_.rank()); }
  [[nodiscard]] int island_count() const { return static_cast<int>(layout_.islands().size()); }

  Voyage voyage_;
  const Layout& layout_;
  Rewritten call_;
  anynpu_dtype dtype_;

 private:
  static std::vector<std::span<std::byte>> messages_of(const Span& part, anynpu_dtype dtype) {
    const std::span whole(static_cast<std::byte*>(part.data), part.count * size_of(dtype));
    std::vector<std::span<std::byte>> messages;
    for (size_t start = 0; start < whole.size(); start += kMaxMessageBytes) {
      messages.push_back(whole.subspan(start, std::min(kMaxMessageBytes, whole.size() - start)));
    }
    return messages;
  }

  void wait_for(std::vector<Transfer>& transfers) {
    for (Transfer& transfer : transfers) voyage_.link.wait(transfer, voyage_.context);
    transfers.clear();
  }

  Workspace workspace_;  // outlives the transfers
  int channel_;
  std::vector<Transfer> sends_;
  std::vector<Transfer> receives_;
};

class ReduceScatter final : public LinkPhase {
 public:
  ReduceScatter(const Voyage& voyage, int channel, Rewritten call,
                const std::vector<double>& factors)
      : LinkPhase(voyage, channel, std::move(call)),
        op_(call_.head.reduce),
        factors_(factors),
        partials_(island_count()) {
    for (int island = 0; island < island_count(); ++island) {
      if (island == home()) continue;
      partials_[island] = scratch(call_.recv[0].count, partial_dtype(island));
      start_receive(layout_.agent_for(layout_.rank(), island), partials_[island],
                    partial_dtype(island));
    }
  }

  // The island's own round comes last, while the others' results are under way.
  void send() override {
    for (int round = 1; round < layout_.rounds(); ++round) {
      const Span partial = reduce_locally(parts_in(round, call_.send));
      if (partial.count != 0) start_send(layout_.own_client(round), partial, partial_dtype(home()));
    }
    partials_[home()] = reduce_locally(parts_in(0, call_.send));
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
      if (partial.dtype != common) copy(partial, inputs.back(), voyage_.context);
    }
    const double ranks = layout_.size();
    eltwise(inputs, as_tensor(call_.recv[0], dtype_), op_ == ANYNPU_PREMUL_SUM ? ANYNPU_SUM : op_,
            std::span(&ranks, op_ == ANYNPU_AVG ? 1 : 0), voyage_.context);
    wait_for_sends();
  }

 private:
  // A partial result that is not exact stays wide, so that the whole is rounded once.
  [[nodiscard]] anynpu_dtype partial_dtype(int island) const {
    const bool is_input = layout_.islands()[island].size() == 1 && op_ != ANYNPU_PREMUL_SUM;
    return is_input || op_ == ANYNPU_MIN || op_ == ANYNPU_MAX ? dtype_ : widened(dtype_);
  }

  // Each mate gets the island's reduction of its part.
  Span reduce_locally(const std::vector<Span>& parts) {
    const bool premultiplies = op_ == ANYNPU_PREMUL_SUM;
    if (total_count(parts) == 0 || (is_alone() && !premultiplies)) return parts[seat()];
    const anynpu_dtype wide = partial_dtype(home());
    const Span partial = scratch(parts[seat()].count, wide);
    Collective local = call_.head;
    local.reduce = op_ == ANYNPU_AVG ? ANYNPU_SUM : op_;
    local.send = parts.data();
    local.recv = &partial;
    if (wide == dtype_) {
      voyage_.run_locally(local);
      return partial;
    }

    Workspace brief(voyage_.context);
    const auto shares =
        back_to_back(std::vector(parts.size(), partial), dtype_,
                     brief.allocate(parts.size() * partial.count * size_of(dtype_)));
    voyage_.run_locally(
        {.kind = ANYNPU_ALL_TO_ALL, .dtype = dtype_, .send = parts.data(), .recv = shares.data()});
    std::vector<Tensor> inputs;
    std::vector<double> factors;
    for (const int mate : layout_.mates()) {
      inputs.push_back(as_tensor(shares[layout_.seat_of(mate)], dtype_));
      if (premultiplies) factors.push_back(factors_[mate]);
    }
    eltwise(inputs, as_tensor(partial, wide), premultiplies ? ANYNPU_SUM : local.reduce, factors,
            voyage_.context);
    return partial;
  }

  anynpu_reduce_op op_;
  const std::vector<double>& factors_;
  std::vector<Span> partials_;  // of this rank's part, from each island
};

class AllGather final : public LinkPhase {
 public:
  AllGather(const Voyage& voyage, int channel, Rewritten call)
      : LinkPhase(voyage, channel, std::move(call)) {
    for (int round = 1; round < layout_.rounds(); ++round) {
      const int client = layout_.own_client(round);
      if (client >= 0) start_receive(client, call_.recv[client], dtype_);
    }
  }

  // Each island starts with another, so that no link carries all the first messages.
  void send() override {
    for (int step = 1; step < island_count(); ++step) {
      const int island = (home() + step) % island_count();
      start_send(layout_.agent_for(layout_.rank(), island), call_.send[0], dtype_);
    }
  }

  void finish() override {
    share(parts_in(0, call_.recv), call_.send[0]);
    wait_for_receives();
    for (int round = 1; round < layout_.rounds(); ++round) {
      const auto parts = parts_in(round, call_.recv);
      share(parts, parts[seat()]);
    }
    wait_for_sends();
  }

 private:
  void share(const std::vector<Span>& parts, const Span& own) {
    if (is_alone()) return copy_parts(parts, {&own, 1}, dtype_, voyage_.context);
    voyage_.run_locally(
        {.kind = ANYNPU_ALL_GATHER, .dtype = dtype_, .send = &own, .recv = parts.data()});
  }
};

class Broadcast final : public LinkPhase {
 public:
  Broadcast(const Voyage& voyage, int channel, Rewritten call)
      : LinkPhase(voyage, channel, std::move(call)),
        root_(call_.head.root),
        node_((home() - layout_.island_of(root_) + island_count()) % island_count()) {
    if (node_ != 0 && carries()) start_receive(carrier((node_ - 1) / 2), call_.recv[0], dtype_);
  }

  void send() override {
    if (node_ == 0) pass_on();
  }

  void finish() override {
    wait_for_receives();
    if (node_ != 0) pass_on();
    if (!is_alone()) {
      voyage_.run_locally({.kind = ANYNPU_BROADCAST,
                           .dtype = dtype_,
                           .root = layout_.seat_of(carrier(node_)),
                           .recv = call_.recv.data()});
    }
    wait_for_sends();
  }

 private:
  [[nodiscard]] int carrier(int node) const {
    return node == 0 ? root_
                     : layout_.islands()[(layout_.island_of(root_) + node) % island_count()][0];
  }
  [[nodiscard]] bool carries() const { return carrier(node_) == layout_.rank(); }

  void pass_on() {
    for (const int child : {(2 * node_) + 1, (2 * node_) + 2}) {
      if (child < island_count() && carries()) start_send(carrier(child), call_.recv[0], dtype_);
    }
  }

  int root_;
  int node_;  // this island's place in the tree
};

class Pairwise final : public LinkPhase {
 public:
  Pairwise(const Voyage& voyage, int channel, Rewritten call, size_t skipped_bytes)
      : LinkPhase(voyage, channel, std::move(call)), skipped_bytes_(skipped_bytes) {
    for_parts_abroad(part_from,
                     [&](int peer, const Span& part) { start_receive(peer, part, dtype_); });
  }

  void send() override {
    for_parts_abroad(part_for, [&](int peer, const Span& part) { start_send(peer, part, dtype_); });
  }

  void finish() override {
    if (!has_root(call_.head.kind) || layout_.is_mate(call_.head.root)) {
      Rewritten local = call_;
      local.head.root = has_root(call_.head.kind) ? layout_.seat_of(call_.head.root) : 0;
      for (auto* parts : {&local.send, &local.recv}) {
        if (std::ssize(*parts) == layout_.size()) *parts = parts_in(0, *parts);
      }
      is_alone() ? copy_parts(local.recv, local.send, dtype_, voyage_.context)
                 : voyage_.run_locally(local.collective());
    }
    wait_for_receives();
    wait_for_sends();
  }

 private:
  template <typename Body>
  void for_parts_abroad(decltype(&part_for) part_of, const Body& body) {
    for (int step = 1; step < layout_.size(); ++step) {
      const int peer = (layout_.rank() + step) % layout_.size();
      const Span* part =
          layout_.is_mate(peer) ? nullptr : part_of(call_.collective(), layout_.rank(), peer);
      if (part != nullptr && part->count * size_of(dtype_) > skipped_bytes_) body(peer, *part);
    }
  }

  size_t skipped_bytes_;
};

}  // namespace

void Voyage::run_locally(const Collective& collective) const {
  Context patient = context;
  patient.timeout += kLocalDeadlineMargin;
  local.run(collective, patient);
  link.note_step();
}

std::unique_ptr<Phase> reduce_scatter_phase(const Voyage& voyage, int channel, Rewritten call,
                                            const std::vector<double>& factors) {
  return std::make_unique<ReduceScatter>(voyage, channel, std::move(call), factors);
}
std::unique_ptr<Phase> all_gather_phase(const Voyage& voyage, int channel, Rewritten call) {
  return std::make_unique<AllGather>(voyage, channel, std::move(call));
}
std::unique_ptr<Phase> broadcast_phase(const Voyage& voyage, int channel, Rewritten call) {
  return std::make_unique<Broadcast>(voyage, channel, std::move(call));
}
std::unique_ptr<Phase> pairwise_phase(const Voyage& voyage, int channel, Rewritten call,
                                      size_t skipped_bytes) {
  return std::make_unique<Pairwise>(voyage, channel, std::move(call), skipped_bytes);
}

}  // namespace anynpu::group
