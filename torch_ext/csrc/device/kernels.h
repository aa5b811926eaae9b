// Registers the device's kernels with the dispatcher.
#pragma once

#include <torch/library.h>

namespace anynpu::torch_ext::device {

// Registrations last as long as the process.
inline torch::Library& kernels_for(const char* name_space, c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, name_space, key, __FILE__, __LINE__);
}

// Allocation, views, and ops that are built from other ops.
void install_tensor_kernels();
// Every op that has no kernel yet goes to the plugin or to its CPU kernel. Call it last.
void install_routed_kernels();
void install_autocast();

}  // namespace anynpu::torch_ext::device
