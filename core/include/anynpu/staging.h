// Moves tensors between a device and the host.
#pragma once

#include <cstddef>
#include <memory>

#include "anynpu/runtime.h"
#include "anynpu/types.h"

namespace anynpu {

// Host memory and a view of it.
struct HostTensor {
  // Contiguous and not initialised.
  static HostTensor like(const Tensor& tensor);

  std::unique_ptr<std::byte[]> memory;
  Tensor view{};
};

// Both wait for the context's stream. A downloaded tensor may have any strides; an uploaded one
// is contiguous and has the dtype and shape of `to`.
HostTensor download(const Tensor& from, const Context& context);
void upload(const Tensor& from, const Tensor& to, const Context& context);

}  // namespace anynpu
