// ANYNPU_OP_MX_QUANTIZE, ANYNPU_OP_MX_DEQUANTIZE and ANYNPU_OP_MX_MATMUL.
#pragma once

#include "anynpu/plugin.h"

namespace anynpu::cpu {

bool supports_mx(const anynpu_op& op);
void mx(const anynpu_op& op, const anynpu_call& call);

}  // namespace anynpu::cpu
