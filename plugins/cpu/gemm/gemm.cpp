#include "plugins/cpu/gemm/gemm.h"

#include <algorithm>

#include "anynpu/types.h"
#include "plugins/cpu/gemm/blocked.h"
#include "plugins/cpu/gemm/kernels.h"
#include "plugins/cpu/gemm/onednn.h"
#include "plugins/cpu/gemm/parts.h"
#include "plugins/cpu/gemm/tiny.h"

namespace anynpu::cpu {
namespace {

// Reading a value of x or w costs about as much as this many multiplications.
constexpr double kReadCost = 12;
// The cost, in multiplications, that pays for waking a thread.
constexpr double kCostPerThread = 1 << 18;

double cost_of(int64_t rows, int64_t cols, int64_t depth) {
  const auto m = static_cast<double>(rows);
  const auto n = static_cast<double>(cols);
  return (m * n + kReadCost * (m + n)) * static_cast<double>(depth + 4);
}

int useful_threads(double cost, int threads) {
  return static_cast<int>(std::clamp<double>(cost / kCostPerThread, 1, threads));
}

struct Extent {
  int64_t rows;
  int64_t cols;
};

// The cheapest block of y such that `parts` of them cover it.
Extent part_extent(const Matrix& y, int parts) {
  Extent best{y.rows, y.cols};
  for (int down = 1; down <= parts; ++down) {
    const Extent part{std::min(y.rows, round_up(ceil_div(y.rows, down), gemm::kTileRows)),
                      std::min(y.cols, round_up(ceil_div(y.cols, parts / down), kColumnStep))};
    if (cost_of(part.rows, part.cols, 0) < cost_of(best.rows, best.cols, 0)) best = part;
  }
  return best;
}

// The kernels take many columns of y at once, so a single one would leave most of them idle.
bool fills_vectors_better_transposed(const Product& product) {
  const Matrix& y = product.y;
  return y.cols == 1 && y.rows > 1 && y.row_stride == 1 && product.packed.data == nullptr;
}

}  // namespace

void multiply(const Product& product, int threads) {
  const Matrix& y = product.y;
  if (y.rows == 0 || y.cols == 0) return;
  if (fills_vectors_better_transposed(product)) {
    multiply({product.w.transposed(), product.x.transposed(), y.transposed(),
              product.bias.transposed(), product.alpha, product.beta},
             threads);
    return;
  }
  if (gemm::multiply_on_onednn(product, threads)) return;
  const int parts = useful_threads(cost_of(y.rows, y.cols, product.x.cols), threads);
  if (parts == 1) {
    gemm::multiply_blocked(product);
    return;
  }
  const Extent part = part_extent(y, parts);
  const int64_t across = ceil_div(y.cols, part.cols);
  for_each_range(
      ceil_div(y.rows, part.rows) * across, 1, threads, [&](int64_t first, int64_t count) {
        for (int64_t index = first; index < first + count; ++index) {
          const int64_t row = index / across * part.rows;
          const int64_t col = index % across * part.cols;
          gemm::multiply_blocked(product.block(row, col, std::min(part.rows, y.rows - row),
                                               std::min(part.cols, y.cols - col)));
        }
      });
}

size_t packed_bytes(const Product& product) {
  if (gemm::suits_onednn(product) || product.w.cols < kColumnStep / 4) return 0;
  return gemm::packed_column_bytes(product.w) * round_up(product.w.cols, kColumnStep);
}

PackedWeights pack_weights(const Matrix& w, void* memory, int threads) {
  const PackedWeights packed{static_cast<std::byte*>(memory), gemm::packed_column_bytes(w)};
  for_each_range(w.cols, kColumnStep, threads, [&](int64_t col, int64_t cols) {
    gemm::pack_columns(w.block(0, col, w.rows, cols),
                       {packed.data + (col * packed.column_bytes), packed.column_bytes});
  });
  return packed;
}

void matmul(const anynpu_op& op, const anynpu_call& call) {
  const Tensor& x = op.inputs[0];
  const Tensor& w = op.inputs[1];
  const Tensor& y = op.outputs[0];
  Product product{.x = matrix_of(x), .w = matrix_of(w), .y = matrix_of(y)};
  if (op.scalar_count == 2) {
    product.alpha = op.scalars[0];
    product.beta = op.scalars[1];
  }
  // As in BLAS, an operand that is scaled by 0 is not read, so its NaNs do not count.
  if (product.alpha == 0) product.x.cols = product.w.rows = 0;
  if (bias_of(op) != nullptr && product.beta != 0) product.bias = matrix_of(*bias_of(op));
  if (y.dims == 2) {
    multiply(product, call.threads);
    return;
  }

  const auto run = [&](int64_t first, int64_t count, int threads) {
    Product one = product;
    for (int64_t index = first; index < first + count; ++index) {
      one.x.data = slice(x, 0, index, 1).data;
      one.w.data = slice(w, 0, index, 1).data;
      one.y.data = slice(y, 0, index, 1).data;
      if (gemm::is_tiny(one)) {
        return gemm::multiply_tiny(one, {x.strides[0], w.strides[0], y.strides[0]}, count);
      }
      multiply(one, threads);
    }
  };
  // Threads take whole matrices, and share those that are left over if that is worth it.
  const double cost = cost_of(product.y.rows, product.y.cols, product.x.cols);
  const int64_t batch = y.shape[0];
  const int64_t shared =
      useful_threads(cost, call.threads) == call.threads ? batch % call.threads : 0;
  for_each_range(batch - shared, static_cast<int64_t>(kCostPerThread / (cost + 1)) + 1,
                 call.threads, [&](int64_t first, int64_t count) { run(first, count, 1); });
  run(batch - shared, shared, call.threads);
}

}  // namespace anynpu::cpu
