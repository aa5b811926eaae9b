// Makes the CPU's fused optimizer kernels step as the unfused optimizers do.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace anynpu::torch_ext::device {

bool is_fused_optimizer(const c10::FunctionSchema& schema);

// Stands in for the op's CPU kernel: the stack holds CPU tensors. May write to `found_inf`.
void run_fused_optimizer(const c10::OperatorHandle& op, c10::Stack& stack);

}  // namespace anynpu::torch_ext::device
