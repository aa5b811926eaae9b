// The autograd engine counts devices once, at the first backward pass, and has no public way to
// tell whether it has. A device that is registered later fails an internal assertion.
#pragma once

#include <torch/csrc/autograd/engine.h>

namespace anynpu::torch_ext::compat {

inline bool has_autograd_started() {
  struct EngineProbe : torch::autograd::Engine {
    static bool has_threads() {
      return get_default_engine().*(&EngineProbe::thread_pool_shared_) != nullptr;
    }
  };
  return EngineProbe::has_threads();
}

}  // namespace anynpu::torch_ext::compat
