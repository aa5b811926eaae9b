// ANYNPU_OP_COPY, ANYNPU_OP_FILL and ANYNPU_OP_ELTWISE, for any strides.
#pragma once

#include "anynpu/plugin.h"

namespace anynpu::cpu {

bool supports_elementwise(const anynpu_op& op);
// PyTorch's kernels take short rows with gaps between them faster than a general fold does.
bool is_slow_eltwise(const anynpu_op& op);
void elementwise(const anynpu_op& op, const anynpu_call& call);

}  // namespace anynpu::cpu
