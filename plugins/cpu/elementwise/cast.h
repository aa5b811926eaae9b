// Converts contiguous arrays between dtypes, as PyTorch does.
#pragma once

#include <cstdint>

#include "anynpu/plugin.h"

namespace anynpu::cpu {

// Bool, the integers, and the floating types from float8_e4m3fn and float8_e5m2 to float64.
constexpr bool is_castable(anynpu_dtype dtype) { return dtype <= ANYNPU_FLOAT8_E5M2; }

void cast(const void* from, anynpu_dtype from_dtype, void* to, anynpu_dtype to_dtype,
          int64_t count);

}  // namespace anynpu::cpu
