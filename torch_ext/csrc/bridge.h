// Translates PyTorch's tensors, dtypes and streams to core's.
#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/core/Stream.h>

#include <optional>
#include <utility>

#include "anynpu/runtime.h"
#include "anynpu/types.h"

namespace anynpu::torch_ext {

std::optional<anynpu_dtype> find_dtype(c10::ScalarType type);
// Throws TypeError for a dtype that the ABI lacks.
anynpu_dtype to_dtype(c10::ScalarType type);

// A view of the tensor's memory; the caller resolves lazy conjugation and negation.
Tensor view_of(const at::TensorBase& tensor);

// The plugin that serves the device, with its current stream and torch's thread count. Fetch it
// right before each launch: that also drains another extension's host-side queue.
Context context_for(c10::Device device);
Context context_for(c10::Stream stream);

// What context_for() gives as Context::interrupted. Set by the Python module.
void set_interrupt_check(bool (*interrupted)());

// Throws the torch exception that fits the status.
[[noreturn]] void raise(const Error& error);

template <typename Body>
decltype(auto) translate_errors(Body&& body) {
  try {
    return std::forward<Body>(body)();
  } catch (const Error& error) {
    raise(error);
  }
}

}  // namespace anynpu::torch_ext
