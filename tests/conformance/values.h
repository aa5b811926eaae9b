// Number formats and reductions in plain scalar code, which shares nothing with any plugin.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "anynpu/types.h"

namespace anynpu::conformance {

// Holds every value of every real dtype exactly.
using Number = long double;
using Values = std::vector<Number>;

// Floats round to nearest, ties to even. FLOAT4_E2M1_X2 stands for one value in the low nibble.
void encode(Number value, anynpu_dtype dtype, std::byte* to);
Number decode(const std::byte* from, anynpu_dtype dtype);
Number rounded(Number value, anynpu_dtype dtype);

// The relative distance between neighbouring values; 0 for integers.
Number epsilon(anynpu_dtype dtype);

// Values of the dtype: floats from -1 to 1, integers from all of their range.
Values random_values(anynpu_dtype dtype, size_t count, uint64_t seed);

// The `index`th operand of a reduction, so small that no order of folding overflows or rounds.
Values small_values(anynpu_dtype dtype, anynpu_reduce_op op, size_t count, int index,
                    uint64_t seed);

// Not rounded. `weights` are empty or one per input.
Values fold(std::span<const Values> inputs, anynpu_dtype dtype, anynpu_reduce_op op,
            std::span<const double> weights = {});

// What an output should hold, and how far from that each element may be.
struct Expected {
  Values values;
  Values slack;  // empty for an exact result
};
// Allows for `steps` roundings to the dtype.
Expected within_rounding(Values values, anynpu_dtype dtype, Number steps = 1);

// Row-major x [m,k] @ w [k,n], with the slack of accumulating in float32, or float64 for that
// dtype.
Expected product(const Values& x, const Values& w, int64_t m, int64_t k, int64_t n,
                 anynpu_dtype dtype);
// Adds factor * term, which repeats if it is shorter, with the slack of rounding both to the dtype.
void accumulate(Expected& total, const Expected& term, Number factor, anynpu_dtype dtype);

// All reductions that the ABI defines.
std::vector<std::pair<anynpu_dtype, anynpu_reduce_op>> all_reductions();

inline constexpr std::array kMatmulDtypes{ANYNPU_FLOAT16, ANYNPU_BFLOAT16, ANYNPU_FLOAT32,
                                          ANYNPU_FLOAT64};

}  // namespace anynpu::conformance
