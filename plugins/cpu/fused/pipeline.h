// What the fused ops share: tiles, their way through shared memory, and weights packed once.
#pragma once

#include <algorithm>
#include <cstdint>

#include "anynpu/plugin_support.h"
#include "plugins/cpu/comm/exchange.h"
#include "plugins/cpu/gemm/gemm.h"
#include "plugins/cpu/gemm/parts.h"

namespace anynpu::cpu::fused {

// Enough rows of x to pay for reading a panel of w, and as many columns as then fill a slot.
inline constexpr int64_t kPanelRows = 192;
inline constexpr int64_t kPanelCols = 1344;
// How far a rank may run ahead of its peers, or behind them, without anyone waiting.
inline constexpr int64_t kLag = Exchange::kDepth / 2;

struct SlotTile {
  int64_t row;
  int64_t col;
  int64_t rows;
  int64_t cols;
};

// Covers a matrix with tiles of one size, but for those at its edges.
struct SlotTiling {
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t tile_rows = 1;
  int64_t tile_cols = 1;

  [[nodiscard]] int64_t down() const { return ceil_div(rows, tile_rows); }
  [[nodiscard]] int64_t across() const { return ceil_div(cols, tile_cols); }
  [[nodiscard]] int64_t count() const { return down() * across(); }
  [[nodiscard]] SlotTile at(int64_t i, int64_t j) const {
    return {i * tile_rows, j * tile_cols, std::min(tile_rows, rows - (i * tile_rows)),
            std::min(tile_cols, cols - (j * tile_cols))};
  }
};

// Calls produce(step, this rank's slot) for each step, and consume(step, all slots) `lag` steps
// later. Until then, produce may read that step too.
template <typename Produce, typename Consume>
void run_steps(Exchange& exchange, int64_t steps, int64_t lag, const Produce& produce,
               const Consume& consume) {
  for (int64_t step = 0; step < steps + lag; ++step) {
    if (step < steps) {
      produce(step, exchange.acquire());
      exchange.publish();
    }
    if (step >= lag) {
      consume(step - lag, exchange.read_all(step - lag));
      exchange.release(step - lag);
    }
  }
  exchange.finish();
}

// Calls body(first, count) on ranges of rows, with as many threads as moving them is worth.
template <typename Body>
void for_each_rows(int64_t rows, int64_t row_bytes, int threads, const Body& body) {
  constexpr int64_t kBytesPerThread = 64 << 10;
  for_each_range(rows, ceil_div(kBytesPerThread, std::max<int64_t>(row_bytes, 1)), threads, body);
}

// The op's x @ w + bias, into `y`.
inline Product product_of(const Op& op, const Matrix& x, const Matrix& y) {
  const Tensor* bias = bias_of(op);
  return {.x = x,
          .w = matrix_of(op.inputs[1]),
          .y = y,
          .bias = bias != nullptr ? matrix_of(*bias) : Matrix{}};
}

// Holds a panel of w packed while row after row of tiles is multiplied with it.
class PanelCache {
 public:
  explicit PanelCache(const anynpu_call& call) : call_(call) {}

  // No panel is wider than the first.
  void multiply(Product product) {
    if (product.w.data != panel_.data || product.w.cols != panel_.cols) {
      panel_ = product.w;
      const size_t bytes = packed_bytes(product);
      if (memory_ == nullptr) memory_ = support::workspace(call_, bytes);
      packed_ = bytes > 0 ? pack_weights(panel_, memory_, call_.threads) : PackedWeights{};
    }
    product.packed = packed_;
    cpu::multiply(product, call_.threads);
  }

 private:
  const anynpu_call& call_;
  void* memory_ = nullptr;
  Matrix panel_;
  PackedWeights packed_;
};

}  // namespace anynpu::cpu::fused
