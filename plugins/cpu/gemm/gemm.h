// Matrix products on the CPU.
#pragma once

#include <cstddef>

#include "anynpu/plugin.h"
#include "plugins/cpu/gemm/matrix.h"

namespace anynpu::cpu {

// With one thread, it may be called from inside a parallel region.
void multiply(const Product& product, int threads);

// For several products like this one with the same w: the memory that pack_weights() needs, or 0
// if packing w once would not help them.
size_t packed_bytes(const Product& product);
// `memory` is aligned to 64 bytes.
PackedWeights pack_weights(const Matrix& w, void* memory, int threads);

// ANYNPU_OP_MATMUL.
void matmul(const anynpu_op& op, const anynpu_call& call);

}  // namespace anynpu::cpu
