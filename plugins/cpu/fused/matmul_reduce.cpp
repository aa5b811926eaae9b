// Each rank multiplies a tile into its slot, and the slots are summed in rank order while they are
// in cache. Tiles depend only on M, N, the dtype and the group's size, which all ranks share.
#include <boost/container/small_vector.hpp>

#include "anynpu/partial_bias.h"
#include "plugins/cpu/fused/fused.h"
#include "plugins/cpu/fused/pipeline.h"
#include "plugins/cpu/simd/reduce.h"

namespace anynpu::cpu::fused {
namespace {

using RankSlots = std::span<const void* const>;

class MatmulReduce {
 public:
  MatmulReduce(const Op& op, const anynpu_call& call)
      : op_(op),
        call_(call),
        exchange_(op, call),
        panels_(call),
        x_(matrix_of(op.inputs[0])),
        w_(matrix_of(op.inputs[1])),
        y_(matrix_of(op.outputs[0])),
        rank_(rank_of(op.comm)),
        ranks_(size_of(op.comm)),
        blocks_(op.kind == ANYNPU_OP_MATMUL_REDUCE_SCATTER ? ranks_ : 1),
        dtype_(sum_dtype(x_.dtype)),
        sum_bytes_(static_cast<int64_t>(anynpu::size_of(dtype_))) {
    y_.row_stride = y_.cols;
    plan_tiles();
    prepare_bias();
  }

  void run() {
    const int64_t tiles = tiling_.count();
    const int64_t lag = std::min(kLag, tiles);
    const int64_t late = in_shares_ ? lag : 0;  // a tile's shares travel with a later tile
    const auto produce = [&](int64_t step, std::byte* slot) {
      if (step < tiles) multiply_tile(tile(step), slot);
      if (in_shares_ && step >= lag) {
        sum_share(tile(step - lag), exchange_.read_all(step - lag), slot + share_offset());
      }
    };
    const auto consume = [&](int64_t step, RankSlots slots) {
      if (step < late) return;
      const SlotTile done = tile(step - late);
      if (!in_shares_) {
        write(done, slots, blocks_ > 1 ? rank_ * done.rows * done.cols * sum_bytes_ : 0);
        return;
      }
      for (int rank = 0; rank < ranks_; ++rank) {
        write(share_of(done, rank), slots.subspan(rank, 1), share_offset());
      }
    };
    run_steps(exchange_, tiles + late, lag, produce, consume);
  }

 private:
  // A tile of y stands for the same rows in each of x's blocks, one block for each receiver.
  void plan_tiles() {
    constexpr int64_t kLeastRows = 48;
    constexpr int64_t kLeastSharedBytes = 32 << 10;
    tiling_ = {.rows = y_.rows, .cols = y_.cols};
    if (y_.rows == 0 || y_.cols == 0) return;
    in_shares_ = blocks_ == 1 && ranks_ > 2 && y_.rows >= ranks_ &&
                 y_.rows * y_.cols * sum_bytes_ >= kLeastSharedBytes;
    const int64_t room =
        (in_shares_ ? share_offset() : Exchange::kSlotBytes) / sum_bytes_ / blocks_;
    int64_t rows = x_.rows <= 2 * kPanelRows ? y_.rows : std::max(kPanelRows / blocks_, kLeastRows);
    rows = std::min({rows, y_.rows, std::max<int64_t>(room / kColumnStep, 1)});
    int64_t cols = room / rows;
    if (rows < y_.rows) cols = std::min(cols, kPanelCols);
    const int64_t step = std::min(cols, kColumnStep);
    tiling_.tile_cols = std::min(y_.cols, even_part(y_.cols, cols / step * step, step));
    // A narrow matrix makes up for it in rows.
    tiling_.tile_rows = rows * std::max<int64_t>(room / (rows * tiling_.tile_cols), 1);
  }

  // Among more than two ranks, reading every slot in full costs too much: each rank sums a share of
  // the tile's rows for all. With at least as many rows as ranks, a share is half a tile at most.
  static constexpr int64_t share_offset() { return Exchange::kSlotBytes / 3 * 2 / 64 * 64; }

  [[nodiscard]] SlotTile share_of(const SlotTile& tile, int rank) const {
    const int64_t first = tile.rows * rank / ranks_;
    return {tile.row + first, tile.col, (tile.rows * (rank + 1) / ranks_) - first, tile.cols};
  }

  // Down first, so that a panel of w is packed once.
  [[nodiscard]] SlotTile tile(int64_t index) const {
    return tiling_.at(index % tiling_.down(), index / tiling_.down());
  }

  // Short rows are summed several at a time, so the bias is widened and repeated as often.
  void prepare_bias() {
    constexpr int64_t kRunValues = 4096;
    if (tiling_.count() == 0) return;
    if (tiling_.across() == 1) run_rows_ = std::min(ceil_div(kRunValues, y_.cols), y_.rows);
    if (const Tensor* bias = partial_bias_of(op_)) {
      partial_bias_ = matrix_of(*bias);
      return;
    }
    if (bias_of(op_) == nullptr) return;
    bias_ = dense_matrix(support::workspace(call_, run_rows_ * y_.cols * sum_bytes_), dtype_,
                         run_rows_, y_.cols);
    const Matrix given = matrix_of(*bias_of(op_));
    if (given.col_stride != 1) {
      void* dense = support::workspace(call_, given.cols * given.element_bytes());
      gather(given, dense);
      convert(dense, given.dtype, bias_.data, dtype_, given.cols);
    } else {
      convert(given.data, given.dtype, bias_.data, dtype_, given.cols);
    }
    gather({bias_.data, dtype_, run_rows_ - 1, y_.cols, 0, 1}, bias_.at(1, 0));
  }

  void multiply_tile(const SlotTile& tile, std::byte* slot) {
    const Matrix w = w_.block(0, tile.col, w_.rows, tile.cols);
    const Matrix partial = dense_matrix(slot, dtype_, blocks_ * tile.rows, tile.cols);
    if (tile.rows == y_.rows) {
      const Matrix bias = partial_bias_.block(0, tile.col, x_.rows, tile.cols);
      multiply({.x = x_, .w = w, .y = partial, .bias = bias}, call_.threads);
      return;
    }
    for (int64_t block = 0; block < blocks_; ++block) {
      const int64_t row = (block * y_.rows) + tile.row;
      panels_.multiply({.x = x_.block(row, 0, tile.rows, x_.cols),
                        .w = w,
                        .y = partial.block(block * tile.rows, 0, tile.rows, tile.cols),
                        .bias = partial_bias_.block(row, tile.col, tile.rows, tile.cols)});
    }
  }

  void sum_share(const SlotTile& tile, RankSlots slots, std::byte* to) const {
    const SlotTile share = share_of(tile, rank_);
    sum(slots, (share.row - tile.row) * tile.cols * sum_bytes_, ANYNPU_SUM, {},
        dense_matrix(to, dtype_, share.rows, share.cols));
  }

  void write(const SlotTile& tile, RankSlots slots, int64_t offset) const {
    sum(slots, offset, op_.reduce, bias_.block(0, tile.col, 1, tile.cols),
        y_.block(tile.row, tile.col, tile.rows, tile.cols));
  }

  // Reduces the dense matrices that start `offset` bytes into the slots.
  void sum(RankSlots slots, int64_t offset, anynpu_reduce_op op, const Matrix& bias,
           const Matrix& to) const {
    const int64_t row_bytes = to.cols * sum_bytes_;
    for_each_rows(to.rows, row_bytes, call_.threads, [&](int64_t first, int64_t count) {
      boost::container::small_vector<const void*, 8> inputs(slots.size());
      for (int64_t row = first; row < first + count; row += run_rows_) {
        for (size_t i = 0; i < slots.size(); ++i) {
          inputs[i] = static_cast<const std::byte*>(slots[i]) + offset + (row * row_bytes);
        }
        reduce({.dtype = dtype_,
                .output_dtype = to.dtype,
                .op = op,
                .inputs = {inputs.data(), inputs.size()},
                .divisor = static_cast<double>(ranks_),
                .addend = bias.data,
                .output = to.at(row, 0)},
               std::min(run_rows_, first + count - row) * to.cols);
      }
    });
  }

  const Op& op_;
  const anynpu_call& call_;
  Exchange exchange_;
  PanelCache panels_;
  Matrix x_;
  Matrix w_;
  Matrix y_;
  int rank_;
  int ranks_;
  int64_t blocks_;
  anynpu_dtype dtype_;  // of partial products
  int64_t sum_bytes_;
  SlotTiling tiling_;
  bool in_shares_ = false;
  int64_t run_rows_ = 1;
  Matrix bias_;
  Matrix partial_bias_;
};

}  // namespace
}  // namespace anynpu::cpu::fused

namespace anynpu::cpu {

void matmul_reduce(const anynpu_op& op, const anynpu_call& call) {
  if (size_of(op.comm) > 1) {
    fused::MatmulReduce(op, call).run();
  } else {
    multiply(fused::product_of(op, matrix_of(op.inputs[0]), matrix_of(op.outputs[0])),
             call.threads);
  }
}

}  // namespace anynpu::cpu
