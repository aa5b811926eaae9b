// Registers the device's kernels with the dispatcher.
#pragma once

#include <torch/library.h>

#include <vector>

namespace anynpu::torch_ext::device {

// Registrations last as long as the process.
inline torch::Library& kernels_for(const char* name_space, c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, name_space, key, __FILE__, __LINE__);
}

// Define one at file scope to bind a family of ATen's ops to the op table. Where the host shares
// the device's memory it is not installed, and ATen's own kernels run in place.
struct CardBinding {
  using Install = void (*)(torch::Library& library);

  explicit CardBinding(Install install) { all().push_back(install); }
  static std::vector<Install>& all() {
    static std::vector<Install> installs;
    return installs;
  }
};

// Allocation, views, and ops that are built from other ops.
void install_tensor_kernels();
// Every op that has no kernel yet goes to the plugin or to its CPU kernel. Call it last.
void install_routed_kernels();
void install_autocast();

}  // namespace anynpu::torch_ext::device
