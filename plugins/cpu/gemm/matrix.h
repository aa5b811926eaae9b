// The operands of a matrix product.
#pragma once

#include <cstddef>
#include <cstdint>

#include "anynpu/plugin.h"
#include "plugins/cpu/elementwise/move.h"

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

// Copies the matrix, keeping its dtype, to dense rows.
inline void gather(const Matrix& from, void* to) {
  if (from.rows == 0 || from.cols == 0) return;
  move_plane({from.data, from.row_stride, from.col_stride}, {to, from.cols}, from.rows, from.cols,
             from.element_bytes());
}

// Products are split between columns at multiples of this.
inline constexpr int64_t kColumnStep = 64;

// A copy of w in the layout that the kernels read, from pack_weights().
struct PackedWeights {
  std::byte* data = nullptr;
  int64_t column_bytes = 0;
};

// y = alpha * x @ w + beta * bias, rounded once. x and w share a dtype, and y has that or
// sum_dtype() of it, with a column stride of 1. The bias has y's shape and either dtype, or null
// data; it may be y.
struct Product {
  Matrix x;
  Matrix w;
  Matrix y;
  Matrix bias;
  double alpha = 1;
  double beta = 1;
  PackedWeights packed;  // optional

  // The product that gives this block of y. With packed weights, kColumnStep divides `col`.
  [[nodiscard]] Product block(int64_t row, int64_t col, int64_t height, int64_t width) const {
    return {x.block(row, 0, height, x.cols),
            w.block(0, col, w.rows, width),
            y.block(row, col, height, width),
            bias.block(row, col, height, width),
            alpha,
            beta,
            {packed.data + (col * packed.column_bytes), packed.column_bytes}};
  }
};

}  // namespace anynpu::cpu
