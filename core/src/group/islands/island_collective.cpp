#include "group/islands/island_collective.h"

#include <bit>
#include <cstring>
#include <deque>
#include <numeric>

#include "anynpu/ops.h"
#include "anynpu/workspace.h"
#include "group/islands/channels.h"

namespace anynpu::group {
namespace {

// A call goes in pieces, three at a time, to keep the network busy while ranks reduce and copy.
// Smaller ones are slower: each message makes the caller and the transport contend for a lock.
constexpr size_t kPieceBytes = 16 << 20;

class IslandCollective {
 public:
  IslandCollective(const Collective& collective, Engine& engine, HeaderExchange& headers,
                   const IslandCall& island_call)
      : c_(collective),
        engine_(engine),
        place_(engine.place()),
        headers_(headers),
        island_call_(island_call),
        call_(island_call.monitor.calls()),
        element_(size_of(collective.dtype)) {}

  void run() {
    if (is_pairwise(c_.kind)) return run_pairwise();
    const auto parts = common_parts(c_, place_);
    size_t longest = 0;
    for (const Span& part : parts) longest = std::max(longest, part.count);
    const size_t input = c_.kind == ANYNPU_REDUCE_SCATTER ? total_count(parts) : longest;
    // Not PREMUL_SUM: CPUs differ in whether they round its products, and so would the ranks.
    const bool premultiplies = reduces(c_.kind) && c_.reduce == ANYNPU_PREMUL_SUM;
    if (input * element_ <= headers_.capacity() && !premultiplies) return run_in_headers();
    run_in_pieces(longest);
  }

 private:
  struct PiecePhases {
    std::unique_ptr<Workspace> workspace;
    std::unique_ptr<Phase> first;
    std::unique_ptr<Phase> second;
  };

  void exchange_headers(size_t data_bytes) {
    Signature mine = signature_of(c_, place_);
    mine.notes[0] = std::bit_cast<uint64_t>(c_.factor);
    const auto all = headers_.exchange(mine, data_bytes, island_call_);
    check_same_call(all, place_);
    engine_.check_lengths(c_, all, island_call_.context);
    for (const Signature& theirs : all) factors_.push_back(std::bit_cast<double>(theirs.notes[0]));
  }

  void copy_part(void* to, const void* from, const Span& part) const {
    if (part.count != 0) std::memcpy(to, from, part.count * element_);
  }

  // The exchange of headers is the whole call: every rank gets every input.
  void run_in_headers() {
    const bool is_source = c_.kind == ANYNPU_BROADCAST && c_.root == place_.rank;
    size_t bytes = 0;
    size_t own_offset = 0;
    for (int i = 0;
         const Span& part : is_source ? recv_parts(c_, place_) : send_parts(c_, place_)) {
      if (i++ == place_.rank) own_offset = bytes;
      copy_part(headers_.own_data() + bytes, part.data, part);
      bytes += part.count * element_;
    }
    exchange_headers(bytes);
    if (recv_part_count(c_, place_) == 0 || is_source) return;
    std::vector<Tensor> inputs;
    for (int rank = 0; rank < place_.size(); ++rank) {
      if (reduces(c_.kind)) {
        inputs.push_back(
            as_tensor({headers_.data_of(rank) + own_offset, c_.recv->count}, c_.dtype));
      } else if (const Span* part = part_from(c_, place_.rank, rank)) {
        copy_part(part->data, headers_.data_of(rank), *part);
      }
    }
    if (reduces(c_.kind))
      eltwise(inputs, as_tensor(*c_.recv, c_.dtype), c_.reduce, {}, island_call_.context);
  }

  // Each peer has a cell in the header, and both ends of a part know whether it fits.
  void run_pairwise() {
    const bool is_one_part = c_.kind == ANYNPU_GATHER;
    const size_t cell = headers_.capacity() / (is_one_part ? 1 : place_.size());
    const auto offset_for = [&](int rank) { return is_one_part ? 0 : rank * cell; };
    const auto is_in_header = [&](const Span* part, int peer) {
      return part != nullptr && !island_call_.layout.is_local(peer) &&
             part->count * element_ <= cell;
    };
    size_t bytes = 0;
    for (int peer = 0; peer < place_.size(); ++peer) {
      const Span* part = part_for(c_, place_.rank, peer);
      if (!is_in_header(part, peer)) continue;
      copy_part(headers_.own_data() + offset_for(peer), part->data, *part);
      bytes = offset_for(peer) + (part->count * element_);
    }
    const auto phase = pairwise_phase(island_call_, phase_channel(call_, 0), {c_, place_}, cell);
    exchange_headers(bytes);
    phase->send();
    for (int peer = 0; peer < place_.size(); ++peer) {
      const Span* part = part_from(c_, place_.rank, peer);
      if (!is_in_header(part, peer)) continue;
      copy_part(part->data, headers_.data_of(peer) + offset_for(place_.rank), *part);
    }
    phase->finish();
  }

  void run_in_pieces(size_t longest) {
    const size_t step = kPieceBytes / element_ / common_parts(c_, place_).size();
    const size_t count = (longest + step - 1) / step;
    const CollectiveCopy whole(c_, place_);
    std::deque<PiecePhases> pieces;
    size_t retired = 0;
    const auto piece = [&](size_t index) -> PiecePhases& { return pieces[index - retired]; };

    if (count > 0) pieces.push_back(open(whole.piece(0, step)));
    exchange_headers(0);
    for (size_t i = 0; i < count + 2; ++i) {
      if (i + 1 < count) pieces.push_back(open(whole.piece((i + 1) * step, step)));
      if (i < count) piece(i).first->send();
      if (i >= 1 && i <= count) {
        piece(i - 1).first->finish();
        if (piece(i - 1).second) piece(i - 1).second->send();
      }
      if (i >= 2) {
        if (piece(i - 2).second) piece(i - 2).second->finish();
        pieces.pop_front();
        ++retired;
      }
    }
  }

  PiecePhases open(CollectiveCopy call) {
    const int channel = phase_channel(call_, 0);
    if (c_.kind == ANYNPU_BROADCAST) return {.first = broadcast_phase(island_call_, channel, call)};
    if (c_.kind == ANYNPU_ALL_GATHER)
      return {.first = all_gather_phase(island_call_, channel, call)};
    if (c_.kind == ANYNPU_REDUCE_SCATTER) return {.first = open_reduction(call)};

    // Each rank reduces a share, and passes it on.
    PiecePhases piece{.workspace = std::make_unique<Workspace>(island_call_.context)};
    const auto inputs = shares_of(call.send[0]);
    const auto outputs = call.recv.empty() ? call.recv : shares_of(call.recv[0]);
    const size_t count = inputs[place_.rank].count;
    const Span own = outputs.empty() ? Span{piece.workspace->allocate(count * element_), count}
                                     : outputs[place_.rank];
    call.head.kind = ANYNPU_REDUCE_SCATTER;
    call.head.root = 0;
    call.send = inputs;
    call.recv = {own};
    piece.first = open_reduction(call);

    const bool to_all = c_.kind == ANYNPU_ALL_REDUCE;
    call.head = {
        .kind = to_all ? ANYNPU_ALL_GATHER : ANYNPU_GATHER, .dtype = c_.dtype, .root = c_.root};
    call.send = {own};
    call.recv = outputs;
    piece.second = to_all ? all_gather_phase(island_call_, phase_channel(call_, 1), call)
                          : pairwise_phase(island_call_, phase_channel(call_, 1), call);
    return piece;
  }

  // An island's sum of integers may overflow where their mean does not, so then each rank sends its
  // own input.
  std::unique_ptr<Phase> open_reduction(const CollectiveCopy& call) {
    if (c_.reduce == ANYNPU_AVG && is_integral(c_.dtype) && !separate_layout_) {
      std::vector<int> ranks(place_.size());
      std::iota(ranks.begin(), ranks.end(), 0);
      separate_layout_.emplace(place_.rank, ranks);
    }
    const IslandCall island_call{separate_layout_ ? *separate_layout_ : island_call_.layout,
                                 island_call_.local, island_call_.monitor, island_call_.context};
    return reduce_scatter_phase(island_call, phase_channel(call_, 0), call, factors_);
  }

  [[nodiscard]] std::vector<Span> shares_of(const Span& whole) const {
    const size_t share = round_up(ceil_div(static_cast<int64_t>(whole.count), place_.size()), 64);
    std::vector<Span> shares(place_.size());
    for (int rank = 0; rank < place_.size(); ++rank) {
      shares[rank] = window(whole, c_.dtype, rank * share, share);
    }
    return shares;
  }

  const Collective& c_;
  Engine& engine_;
  const Place& place_;
  HeaderExchange& headers_;
  const IslandCall& island_call_;
  uint64_t call_;
  size_t element_;
  std::vector<double> factors_;
  std::optional<IslandLayout> separate_layout_;  // each rank as an island
};

}  // namespace

void run_between_islands(const Collective& collective, Engine& engine, HeaderExchange& headers,
                         const IslandCall& island_call) {
  IslandCollective(collective, engine, headers, island_call).run();
}

}  // namespace anynpu::group
