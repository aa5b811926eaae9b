// Facts about a tensor for which PyTorch has no supported accessor.
#pragma once

#include <ATen/core/Tensor.h>

namespace anynpu::torch_ext::compat {

// Whether the tensor is view_as_real() of a complex one, which is what torch.distributed gives a
// backend. Ranks could otherwise reduce complex numbers with real ones and get no error.
bool is_real_view_of_complex(const at::Tensor& tensor);

// Whether _lazy_clone() can share the storage: it fails on memory that another library owns.
bool can_copy_on_write(const c10::StorageImpl& storage);

// Whether forward-mode autograd has given the tensor a tangent.
inline bool has_tangent(const at::Tensor& tensor) { return tensor._fw_grad(/*level=*/0).defined(); }

}  // namespace anynpu::torch_ext::compat
