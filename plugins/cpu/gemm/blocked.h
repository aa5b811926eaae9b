// The product on one thread: picks a kernel for the shape and feeds it cache-sized blocks.
#pragma once

#include <cstdint>

#include "plugins/cpu/gemm/matrix.h"

namespace anynpu::cpu::gemm {

// y is not empty.
void multiply_blocked(const Product& product);

int64_t packed_column_bytes(const Matrix& w);
// `to` has room for w's columns, rounded up to kColumnStep.
void pack_columns(const Matrix& w, const PackedWeights& to);

}  // namespace anynpu::cpu::gemm
