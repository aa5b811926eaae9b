// Matrices in the OCP Microscaling formats.
#pragma once

#include <cstdint>

#include "anynpu/plugin.h"

namespace anynpu::cpu {

inline constexpr int64_t kBlockValues = 32;
inline constexpr int kScaleBias = 127;
inline constexpr int kNanScale = 255;

// Consecutive blocks of E2M1 or E4M3 values, and a scale byte for each.
struct Blocks {
  uint8_t* data;
  uint8_t* scales;
  bool is_fp4;

  Blocks(const anynpu_tensor& data, const anynpu_tensor& scales)
      : data(static_cast<uint8_t*>(data.data)),
        scales(static_cast<uint8_t*>(scales.data)),
        is_fp4(data.dtype == ANYNPU_FLOAT4_E2M1_X2) {}

  [[nodiscard]] int64_t block_bytes() const { return is_fp4 ? kBlockValues / 2 : kBlockValues; }
  [[nodiscard]] Blocks from(int64_t block) const {
    Blocks rest = *this;
    rest.data += block * block_bytes();
    rest.scales += block;
    return rest;
  }
};

// A matmul sums in float32 with each row's scales taken relative to that row's origin, and applies
// the origins afterwards. Relative exponents in this range neither underflow nor overflow.
inline constexpr int kLowestExponent = -50;
inline constexpr int kHighestExponent = 38;

// Consecutive rows of a matmul's operand.
struct MxRows {
  Blocks first;
  int64_t count;
  int64_t blocks;                    // per row
  const int32_t* origins = nullptr;  // per row: the scale byte that stands for 1

  [[nodiscard]] Blocks at(int64_t row, int64_t block = 0) const {
    return first.from((row * blocks) + block);
  }
};

}  // namespace anynpu::cpu
