// The operands of a matrix product.
#pragma once

#include <cstddef>
#include <cstdint>

#include "anynpu/plugin.h"

namespace anynpu::cpu {

// A view of float16, bfloat16, float32 or float64 values. Strides count elements and may be 0.
struct Matrix {
  void* data = nullptr;
  anynpu_dtype dtype = ANYNPU_FLOAT32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t row_stride = 0;
  int64_t col_stride = 1;

  [[nodiscard]] int64_t element_bytes() const {
    return dtype == ANYNPU_FLOAT64 ? 8 : (dtype == ANYNPU_FLOAT32 ? 4 : 2);
  }
  [[nodiscard]] void* at(int64_t row, int64_t col) const {
    if (data == nullptr) return nullptr;
    return static_cast<std::byte*>(data) +
           ((row * row_stride + col * col_stride) * element_bytes());
  }
  [[nodiscard]] Matrix block(int64_t row, int64_t col, int64_t height, int64_t width) const {
    return {at(row, col), dtype, height, width, row_stride, col_stride};
  }
  [[nodiscard]] Matrix transposed() const {
    return {data, dtype, cols, rows, col_stride, row_stride};
  }
};

inline Matrix dense_matrix(void* data, anynpu_dtype dtype, int64_t rows, int64_t cols) {
  return {data, dtype, rows, cols, cols, 1};
}

// The tensor's last two dims; a vector is one row, with a row stride of 0.
inline Matrix matrix_of(const anynpu_tensor& t) {
  const int col = t.dims - 1;
  if (col == 0) return {t.data, t.dtype, 1, t.shape[0], 0, t.strides[0]};
  return {t.data, t.dtype, t.shape[col - 1], t.shape[col], t.strides[col - 1], t.strides[col]};
}

// The type in which products of `dtype` are summed.
constexpr anynpu_dtype sum_dtype(anynpu_dtype dtype) {
  return dtype == ANYNPU_FLOAT64 ? ANYNPU_FLOAT64 : ANYNPU_FLOAT32;
}

// y = alpha * x @ w + beta * bias, rounded once. x and w share a dtype, and y has that or
// sum_dtype() of it, with a column stride of 1. The bias has y's shape, or null data; it may be y.
struct Product {
  Matrix x;
  Matrix w;
  Matrix y;
  Matrix bias;
  double alpha = 1;
  double beta = 1;
};

}  // namespace anynpu::cpu
