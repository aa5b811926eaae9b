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

// Calls queue(), which queues copies to or from the host, and waits for the context's stream. It
// waits also if that throws, so the host memory may always go afterwards.
template <typename Queue>
void copy_and_wait(const Context& context, const Queue& queue) {
  try {
    queue();
  } catch (...) {
    synchronize(context);
    throw;
  }
  synchronize(context);
}
void copy_and_wait(const Context& context, void* to, const void* from, size_t bytes,
                   anynpu_copy_kind kind);

// These wait for the context's stream too. A downloaded tensor may have any strides; an uploaded
// one has the dtype and shape of `to`.
HostTensor download(const Tensor& from, const Context& context);
void download(const Tensor& from, const Tensor& to, const Context& context);
void upload(const Tensor& from, const Tensor& to, const Context& context);

}  // namespace anynpu
