// Cuts work in parts, and spreads them over OpenMP's threads, which PyTorch and oneDNN share.
#pragma once

#include <algorithm>
#include <cstdint>

#include "anynpu/types.h"
#include "plugins/cpu/elementwise/parallel.h"

namespace anynpu::cpu {

// The size of the fewest equal parts of `total` that are multiples of `step`, as `most` is, and no
// larger than it.
constexpr int64_t even_part(int64_t total, int64_t most, int64_t step) {
  if (total <= most) return round_up(std::max<int64_t>(total, 1), step);
  return round_up(ceil_div(total, ceil_div(total, most)), step);
}

// Calls body(first, count) on up to `threads` ranges that cover [0, total). Ranges start at
// multiples of `step`, which should be large enough to be worth a thread.
template <typename Body>
void for_each_range(int64_t total, int64_t step, int threads, const Body& body) {
  if (total == 0) return;
  parallel_ranges(ceil_div(total, step), threads, [&](int64_t begin, int64_t end, int /*thread*/) {
    body(begin * step, std::min(end * step, total) - (begin * step));
  });
}

}  // namespace anynpu::cpu
