#pragma once

#include "anynpu/plugin.h"

namespace anynpu::cpu {

void mx_matmul(const anynpu_op& op, const anynpu_call& call);

}  // namespace anynpu::cpu
