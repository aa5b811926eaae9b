// Copies a two-dimensional piece of memory between any layouts.
#pragma once

#include <cstddef>
#include <cstdint>

namespace anynpu::cpu {

// Strides count elements.
struct Plane {
  void* data = nullptr;
  int64_t row_stride = 0;
  int64_t col_stride = 1;
};

// The planes are not empty and do not overlap.
// Elements have 1, 2, 4, 8 or 16 bytes, at any address. A transposing move should fit the cache.
void move_plane(const Plane& from, const Plane& to, int64_t rows, int64_t cols, size_t size);

}  // namespace anynpu::cpu
