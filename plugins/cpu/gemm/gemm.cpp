#include "plugins/cpu/gemm/gemm.h"

#include <hwy/base.h>
#include <oneapi/dnnl/dnnl.h>

#include <vector>

#include "anynpu/types.h"

namespace anynpu::cpu {
namespace {

template <typename Body>
void with_element(const Matrix& m, int64_t row, int64_t col, const Body& body) {
  void* at = m.at(row, col);
  if (m.dtype == ANYNPU_FLOAT16) body(*static_cast<hwy::float16_t*>(at));
  if (m.dtype == ANYNPU_BFLOAT16) body(*static_cast<hwy::bfloat16_t*>(at));
  if (m.dtype == ANYNPU_FLOAT32) body(*static_cast<float*>(at));
  if (m.dtype == ANYNPU_FLOAT64) body(*static_cast<double*>(at));
}

template <typename T>
std::vector<T> widen(const Matrix& m) {
  std::vector<T> values(m.rows * m.cols);
  for (int64_t i = 0; i < m.rows; ++i) {
    for (int64_t j = 0; j < m.cols; ++j) {
      with_element(m, i, j, [&](auto v) { values[i * m.cols + j] = hwy::ConvertScalarTo<T>(v); });
    }
  }
  return values;
}

template <typename T>
void multiply_as(const Product& p) {
  const int64_t m = p.y.rows, n = p.y.cols, k = p.x.cols;
  const auto x = widen<T>(p.x), w = widen<T>(p.w);
  const auto bias = p.bias.data != nullptr ? widen<T>(p.bias) : std::vector<T>(m * n);
  std::vector<T> y(m * n);
  if constexpr (sizeof(T) == 4) {
    if (k > 0) dnnl_sgemm('N', 'N', m, n, k, 1, x.data(), k, w.data(), n, 0, y.data(), n);
  } else {
    for (int64_t i = 0; i < m * k; ++i) {
      for (int64_t j = 0; j < n; ++j) y[i / k * n + j] += x[i] * w[i % k * n + j];
    }
  }
  for (int64_t i = 0; i < m * n; ++i) {
    with_element(p.y, i / n, i % n, [&]<typename Out>(Out& out) {
      out = hwy::ConvertScalarTo<Out>(T(p.alpha) * y[i] + T(p.beta) * bias[i]);
    });
  }
}

}  // namespace

void multiply(const Product& product, int /*threads*/) {
  if (product.y.rows == 0 || product.y.cols == 0) return;
  product.x.dtype == ANYNPU_FLOAT64 ? multiply_as<double>(product) : multiply_as<float>(product);
}

bool supports_matmul(const anynpu_op& op) { return is_float(op.inputs[0].dtype); }

void matmul(const anynpu_op& op, const anynpu_call& call) {
  const Tensor &x = op.inputs[0], &w = op.inputs[1], &y = op.outputs[0];
  Product p{.x = matrix_of(x), .w = matrix_of(w), .y = matrix_of(y)};
  if (op.scalar_count == 2) p.alpha = op.scalars[0], p.beta = op.scalars[1];
  if (bias_of(op) != nullptr && p.beta != 0) {
    p.bias = matrix_of(*bias_of(op)).block(0, 0, p.y.rows, p.y.cols);
  }
  for (int64_t i = 0; i < (y.dims == 3 ? y.shape[0] : 1); ++i) {
    p.x.data = slice(x, 0, i, 1).data;
    p.w.data = slice(w, 0, i, 1).data;
    p.y.data = slice(y, 0, i, 1).data;
    multiply(p, call.threads);
  }
}

}  // namespace anynpu::cpu
