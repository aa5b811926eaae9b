// The ops that multiply and communicate. They tile for the caches and do not use `chunks`.
#pragma once

#include "anynpu/plugin.h"

namespace anynpu::cpu {

// ANYNPU_OP_MATMUL_ALL_REDUCE and ANYNPU_OP_MATMUL_REDUCE_SCATTER.
void matmul_reduce(const anynpu_op& op, const anynpu_call& call);

void all_gather_matmul(const anynpu_op& op, const anynpu_call& call);

}  // namespace anynpu::cpu
