// Translates PyTorch's tensors, dtypes and streams to core's.
#pragma once

#include <ATen/core/TensorBase.h>
#include <ATen/core/ivalue.h>
#include <c10/core/Stream.h>

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "anynpu/runtime.h"
#include "anynpu/types.h"

namespace anynpu::torch_ext {

std::optional<anynpu_dtype> find_dtype(c10::ScalarType type);
// Throws TypeError for a dtype that the ABI lacks.
anynpu_dtype to_dtype(c10::ScalarType type);

// The library that has registered PrivateUse1, and where it differs from PyTorch's conventions.
struct DeviceOwner {
  std::string name;
  // Used in place of c10::Stream::native_handle().
  void* (*stream_handle)(const c10::Stream* stream) = nullptr;
  // Dtypes that it stores as narrower ones.
  std::vector<c10::ScalarType> emulated_dtypes;
  // An op (Tensor) -> int that tells how a tensor is stored, and its answers for "as the strides
  // say". Empty if that is the only way.
  std::string layout_op;
  std::vector<int64_t> plain_layouts;
  std::string layout_remedy;
};

// From now on the configured plugin serves PrivateUse1 tensors; until then they are refused.
void serve_device(DeviceOwner owner);

// Throws unless the tensor's memory holds what its dtype and strides say.
void check_plain_memory(const at::TensorBase& tensor);
// The way to a tensor's memory for anything that a plugin gets, after check_plain_memory().
void* data_of(const at::TensorBase& tensor);

// Whether the values are not the ones in memory.
inline bool is_lazy(const at::TensorBase& tensor) {
  return tensor.is_conj() || tensor.is_neg() || tensor._is_zerotensor();
}

// A view of the tensor's memory; the caller resolves a lazy one first.
Tensor view_of(const at::TensorBase& tensor);

// The plugin that serves the device, with its current stream and torch's thread count. Fetch it
// right before each launch: that also drains another extension's host-side queue.
Context context_for(c10::Device device);
Context context_for(c10::Stream stream);

// What context_for() gives as Context::interrupted. Set by the Python module.
void set_interrupt_check(bool (*interrupted)());

// Calls another library's op. Arguments that later versions add get their defaults.
c10::IValue call_op(const char* name, std::vector<c10::IValue> arguments);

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
