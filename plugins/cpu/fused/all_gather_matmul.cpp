// Rows of x pass through the slots, and meet the first panel of w while they are in cache. Tiles
// depend only on M, K and the dtype, which all ranks share.
#include "plugins/cpu/fused/fused.h"
#include "plugins/cpu/fused/pipeline.h"

namespace anynpu::cpu {
namespace {

using namespace fused;

// A tile has whole rows, or a part of a single row.
SlotTiling plan_tiles(const Matrix& x) {
  const int64_t room = static_cast<int64_t>(Exchange::kSlotBytes) / 2 / x.element_bytes();
  const int64_t cols = std::clamp<int64_t>(x.cols, 1, room);
  const int64_t rows = room / cols;
  return {x.rows, x.cols, rows > kPanelRows ? rows - (rows % kPanelRows) : rows, cols};
}

// The rows of `to` receive_segment each other without gaps.
void copy(const Matrix& from, const Matrix& to, int threads) {
  for_each_rows(from.rows, from.cols * from.element_bytes(), threads,
                [&](int64_t row, int64_t rows) {
                  gather(from.block(row, 0, rows, from.cols), to.at(row, 0));
                });
}

}  // namespace

void all_gather_matmul(const anynpu_op& op, const anynpu_call& call) {
  const int ranks = size_of(op.comm);
  const Matrix x = matrix_of(op.inputs[0]);
  const Matrix gathered = dense_matrix(op.outputs[1].data, x.dtype, ranks * x.rows, x.cols);
  const Product product = product_of(op, gathered, matrix_of(op.outputs[0]));
  const int64_t n = product.y.cols;
  const SlotTiling tiling = plan_tiles(x);
  const bool is_tall = tiling.count() > 1 && x.rows > kPanelRows && n > 0;
  const int64_t panel_cols = is_tall ? std::min(n, even_part(n, kPanelCols, kColumnStep)) : 0;

  const auto tile_at = [&](int64_t step) {
    return tiling.at(step / tiling.across(), step % tiling.across());
  };
  const auto produce = [&](int64_t step, std::byte* slot) {
    const SlotTile tile = tile_at(step);
    copy(x.block(tile.row, tile.col, tile.rows, tile.cols),
         dense_matrix(slot, x.dtype, tile.rows, tile.cols), call.threads);
  };
  PanelCache panel(call);
  int64_t multiplied = 0;  // rows of each rank
  const auto consume = [&](int64_t step, std::span<const void* const> slots) {
    const SlotTile tile = tile_at(step);
    const int64_t arrived = tile.col + tile.cols == x.cols ? tile.row + tile.rows : tile.row;
    const int64_t ready = arrived == x.rows ? arrived : arrived - (arrived % kPanelRows);
    for (int rank = 0; rank < ranks; ++rank) {
      const int64_t first = rank * x.rows;
      copy(dense_matrix(const_cast<void*>(slots[rank]), x.dtype, tile.rows, tile.cols),
           gathered.block(first + tile.row, tile.col, tile.rows, tile.cols), call.threads);
      if (is_tall && ready > multiplied) {
        panel.multiply(product.block(first + multiplied, 0, ready - multiplied, panel_cols));
      }
    }
    multiplied = ready;
  };
  Exchange exchange(op, call);
  run_steps(exchange, tiling.count(), std::min(kLag, tiling.count()), produce, consume);
  multiply(product.block(0, panel_cols, gathered.rows, n - panel_cols), call.threads);
}

}  // namespace anynpu::cpu
