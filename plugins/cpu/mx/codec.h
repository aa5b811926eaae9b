// SIMD conversions between MX blocks and floating-point arrays.
#pragma once

#include <cstdint>

#include "plugins/cpu/mx/blocks.h"

namespace anynpu::cpu {

// A block with a NaN gets the NaN scale and zeros. Infinity counts as 2^128.
void encode_blocks(const float* values, const Blocks& to, int64_t count);

void decode_blocks(const Blocks& from, float* values, int64_t count);
// Exact for every scale.
void decode_blocks(const Blocks& from, double* values, int64_t count);
// To bfloat16, with the scales relative to `origin`. Exact within the range of relative exponents.
// The blocks that lie `ahead` further on are prefetched.
void decode_relative(const Blocks& from, int origin, uint16_t* values, int64_t count,
                     int64_t ahead);

struct ByteRange {
  int lowest;
  int highest;
};
ByteRange range_of(const uint8_t* bytes, int64_t count);

// The last step for one row of a matmul. The arrays are padded to a multiple of 32.
struct RowSums {
  const float* sums;
  float row_exponent;
  const float* col_exponents;
  const float* bias;
};
// y[j] = sums[j] * 2^(row_exponent + col_exponents[j]) + bias[j]
void finish_row(const RowSums& row, void* y, anynpu_dtype dtype, int64_t count);

}  // namespace anynpu::cpu
