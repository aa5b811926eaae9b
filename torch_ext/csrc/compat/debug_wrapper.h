// Finds a backend inside the wrapper that TORCH_DISTRIBUTED_DEBUG=DETAIL puts around it. The
// wrapper's header needs Gloo's, which not every PyTorch ships. But the wrapper hands out the
// backend's own name and options, so the options point back to the backend.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace anynpu::torch_ext::compat {

struct OptionsWithOwner final : c10d::Backend::Options {
  OptionsWithOwner(const Options& options, c10d::Backend* owner) : Options(options), owner(owner) {}

  c10::intrusive_ptr<Options> clone() const override {
    return c10::make_intrusive<OptionsWithOwner>(*this, nullptr);
  }

  c10d::Backend* owner;
};

// Null unless the wrapped backend has that name and such options.
inline c10d::Backend* find_wrapped_backend(c10d::Backend& wrapper, const char* name) {
  if (wrapper.getBackendName() != name) return nullptr;
  const auto* options = dynamic_cast<OptionsWithOwner*>(wrapper.getBackendOptions().get());
  return options != nullptr ? options->owner : nullptr;
}

}  // namespace anynpu::torch_ext::compat
