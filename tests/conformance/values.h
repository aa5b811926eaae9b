// Random inputs for the cases.
#pragma once

#include "anynpu/reference.h"

namespace anynpu::conformance {

using namespace reference;

// Values of the dtype: floats from -1 to 1, integers from all of their range.
Values random_values(anynpu_dtype dtype, size_t count, uint64_t seed);

// The `index`th operand of a reduction, so small that no order of folding overflows or rounds.
Values small_values(anynpu_dtype dtype, anynpu_reduce_op op, size_t count, int index,
                    uint64_t seed);

// All reductions that the ABI defines.
std::vector<std::pair<anynpu_dtype, anynpu_reduce_op>> all_reductions();

inline constexpr std::array kMatmulDtypes{ANYNPU_FLOAT16, ANYNPU_BFLOAT16, ANYNPU_FLOAT32,
                                          ANYNPU_FLOAT64};

}  // namespace anynpu::conformance
