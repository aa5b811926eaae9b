// Products of two MXFP4 operands. Doubled E2M1 values are small integers, so a block's dot product
// is exact in int8 arithmetic, which is twice as fast as bfloat16's.
#pragma once

#include <cstddef>
#include <cstdint>

#include "plugins/cpu/mx/blocks.h"

namespace anynpu::cpu {

// The sums, and b's origins, are padded to multiples of these.
inline constexpr int64_t kRowMultiple = 4;
inline constexpr int64_t kColMultiple = 48;

size_t int8_scratch_bytes(int64_t rows, int64_t blocks);

// sums = a @ b.T, relative to the origins. `scratch` is aligned to 64 bytes.
void multiply_int8(const MxRows& a, const MxRows& b, float* sums, int64_t row_stride,
                   void* scratch);

}  // namespace anynpu::cpu
