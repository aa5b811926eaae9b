// Moves the bits of tensors between the host and devices. Any strides; nothing is converted.
#pragma once

#include <ATen/core/Tensor.h>

#include "anynpu/stats.h"

namespace anynpu::torch_ext::device {

// The tensors have one shape and dtype, and at least one is on a device. Waits for a copy to or
// from the host, unless it is `non_blocking` and the host memory is pinned.
Route transfer(const at::Tensor& to, const at::Tensor& from, bool non_blocking = false);

// Waits for any copy into the CPU tensor that the device's current stream may have queued.
void wait_until_readable(const at::Tensor& host, c10::Device device);

}  // namespace anynpu::torch_ext::device
