// Matrix products on the CPU.
#pragma once

#include "anynpu/plugin.h"
#include "plugins/cpu/gemm/matrix.h"

namespace anynpu::cpu {

// With one thread, it may be called from inside a parallel region.
void multiply(const Product& product, int threads);

// ANYNPU_OP_MATMUL.
bool supports_matmul(const anynpu_op& op);
void matmul(const anynpu_op& op, const anynpu_call& call);

}  // namespace anynpu::cpu
