#include "plugins/cpu/comm/collectives.h"

#include <algorithm>
#include <boost/container/small_vector.hpp>
#include <cstring>

#include "plugins/cpu/comm/communicator.h"
#include "plugins/cpu/simd/reduce.h"

namespace anynpu::cpu {
namespace {

using Bytes = std::span<std::byte>;

// What a rank writes in one step: small enough to stay in cache until it is read.
constexpr size_t kStepBytes = size_t{256} << 10;
// Below this, one round trip is worth more than sharing out the arithmetic.
constexpr size_t kSharedReductionBytes = size_t{32} << 10;

Bytes piece(Bytes whole, size_t at, size_t length) {
  return at < whole.size() ? whole.subspan(at, std::min(length, whole.size() - at)) : Bytes();
}

void copy(Bytes to, const void* from) {
  if (!to.empty() && to.data() != from) std::memcpy(to.data(), from, to.size());
}

void write_cell(std::byte* cell, Bytes from) { copy({cell, from.size()}, from.data()); }

class CollectiveRun {
 public:
  CollectiveRun(anynpu_comm* comm, const Collective& collective, const anynpu_call& call)
      : collective_(collective),
        me_(rank_of(comm)),
        ranks_(size_of(comm)),
        exchange_(comm, collective, call) {}

  void execute() {
    const bool whole = collective_.kind == ANYNPU_ALL_REDUCE || collective_.kind == ANYNPU_REDUCE;
    if (whole && ranks_ > 2 && input_for(collective_.root).size() >= kSharedReductionBytes) {
      reduce_in_shares();
    } else {
      send_directly();
    }
    exchange_.finish();
  }

 private:
  // Empty where nothing flows.
  [[nodiscard]] Bytes bytes_in(const Span* part) const {
    return part != nullptr ? bytes_of(*part, collective_.dtype) : Bytes();
  }
  [[nodiscard]] Bytes input_for(int rank) const {
    return bytes_in(part_for(collective_, me_, rank));
  }
  [[nodiscard]] Bytes output_from(int rank) const {
    return bytes_in(part_from(collective_, me_, rank));
  }

  // A step's slot is cut into cells, one for each part that it carries.
  static size_t cell_bytes(int cells) {
    const size_t worthwhile = std::max(kStepBytes, cells * (size_t{16} << 10));
    return std::min(worthwhile, Exchange::kSlotBytes) / cells / 64 * 64;
  }
  // A sender's cells are for the ranks after it, in order.
  [[nodiscard]] size_t cell_index(int sender, int receiver) const {
    return receiver - sender - 1 + (receiver > sender ? 0 : ranks_);
  }

  // Folds, in rank order, `mine` and what lies at offset(rank) in each peer's slot.
  template <typename Offset>
  void fold(int64_t step, Bytes mine, const Offset& offset, void* output) {
    if (mine.empty()) return;
    const bool scaled = collective_.reduce == ANYNPU_PREMUL_SUM;
    if (ranks_ == 1 && !scaled)
      return copy({static_cast<std::byte*>(output), mine.size()}, mine.data());
    boost::container::small_vector<const void*, 16> inputs;
    for (int rank = 0; rank < ranks_; ++rank) {
      inputs.push_back(rank == me_ ? mine.data() : exchange_.read(rank, step) + offset(rank));
    }
    reduce({.dtype = collective_.dtype,
            .op = collective_.reduce,
            .inputs = {inputs.data(), inputs.size()},
            .coefficients = scaled ? exchange_.factors() : std::span<const double>(),
            .output = output},
           mine.size() / anynpu::size_of(collective_.dtype));
  }

  // Each part goes straight to its receiver, which copies or folds it. Writing runs one step ahead
  // of reading, so that ranks rarely wait for each other.
  void send_directly() {
    const bool sends_each = pattern_of(collective_.kind).sends_each;
    const size_t cell = cell_bytes(sends_each ? std::max(ranks_ - 1, 1) : 1);
    const auto offset = [&](int sender) { return sends_each ? cell_index(sender, me_) * cell : 0; };
    const auto send = [&](size_t at) {
      std::byte* slot = exchange_.acquire();
      for (int i = 1; i < ranks_; ++i) {
        const Bytes part = piece(input_for((me_ + i) % ranks_), at, cell);
        write_cell(sends_each ? slot + ((i - 1) * cell) : slot, part);
        if (!sends_each && !part.empty()) break;
      }
      exchange_.publish();
    };

    send(0);
    const int64_t steps = ceil_div(exchange_.longest(), cell);
    for (int64_t step = 0; step < steps; ++step) {
      const size_t at = step * cell;
      if (step > 0) exchange_.release(step - 1);
      if (step + 1 < steps) send(at + cell);
      const Bytes mine = piece(input_for(me_), at, cell);
      if (reduces(collective_.kind)) {
        fold(step, mine, offset, piece(output_from(me_), at, cell).data());
        continue;
      }
      for (int i = 0; i < ranks_; ++i) {
        const int rank = (me_ + i) % ranks_;
        const Bytes to = piece(output_from(rank), at, cell);
        if (to.empty()) continue;
        copy(to, rank == me_ ? mine.data() : exchange_.read(rank, step) + offset(rank));
      }
    }
  }

  // Each round, every rank folds one share of the data. Step s carries the inputs of round s and,
  // in its last cell, the result of round s - 1.
  void reduce_in_shares() {
    const Bytes input = input_for(collective_.root);
    const Bytes output = output_from(me_);
    const size_t cell =
        std::min<size_t>(cell_bytes(ranks_), round_up(ceil_div(input.size(), ranks_), 256));
    const size_t result_at = (ranks_ - 1) * cell;
    const int64_t rounds = ceil_div(input.size(), cell * ranks_);
    const auto share = [&](Bytes whole, int64_t round, int rank) {
      return piece(whole, ((round * ranks_) + rank) * cell, cell);
    };
    const auto offset = [&](int sender) { return cell_index(sender, me_) * cell; };
    const auto collect = [&](int64_t round) {
      for (int i = 1; i < ranks_; ++i) {
        const int rank = (me_ + i) % ranks_;
        const Bytes to = share(output, round, rank);
        if (!to.empty()) copy(to, exchange_.read(rank, round + 1) + result_at);
      }
    };

    for (int64_t step = 0; step <= rounds; ++step) {
      std::byte* slot = exchange_.acquire();
      for (int i = 1; i < ranks_; ++i) {
        write_cell(slot + ((i - 1) * cell), share(input, step, (me_ + i) % ranks_));
      }
      if (step > 0) {
        // Vector stores would first fetch the slot's lines from their last reader; memcpy need not.
        const Bytes result = share(output, step - 1, me_);
        fold(step - 1, share(input, step - 1, me_), offset,
             result.empty() ? slot + result_at : result.data());
        write_cell(slot + result_at, result);
      }
      exchange_.publish();
      if (step > 1) collect(step - 2);
      if (step > 0) exchange_.release(step - 1);
    }
    collect(rounds - 1);
  }

  const Collective& collective_;
  int me_;
  int ranks_;
  Exchange exchange_;
};

}  // namespace

bool supports_collective(anynpu_collective_kind kind, anynpu_dtype dtype, anynpu_reduce_op reduce) {
  const auto known = [](int32_t value, const auto& names) {
    return value >= 0 && value < std::ssize(names);
  };
  return known(kind, kCollectiveNames) && known(dtype, kDtypes) && known(reduce, kReduceOpNames) &&
         (!reduces(kind) || is_reducible(dtype, reduce));
}

void run_collective(anynpu_comm* comm, const Collective& collective, const anynpu_call& call) {
  if (!supports_collective(collective.kind, collective.dtype, collective.reduce)) {
    fail(ANYNPU_UNSUPPORTED, "the cpu plugin has no {} {} of {}", name_of(collective.kind),
         name_of(collective.reduce), name_of(collective.dtype));
  }
  if (collective.root < 0 || collective.root >= size_of(comm)) {
    fail(ANYNPU_INVALID_ARGUMENT, "root is {}; expected 0 to {}", collective.root,
         size_of(comm) - 1);
  }
  CollectiveRun(comm, collective, call).execute();
}

}  // namespace anynpu::cpu
