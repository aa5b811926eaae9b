// Runs any op on device tensors with its CPU kernel.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace anynpu::torch_ext::device {

void run_on_cpu(const c10::OperatorHandle& op, c10::Stack& stack);

}  // namespace anynpu::torch_ext::device
