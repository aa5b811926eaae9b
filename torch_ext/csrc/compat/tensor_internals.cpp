#include "compat/tensor_internals.h"

#include <c10/core/impl/COW.h>
#include <torch/csrc/autograd/variable.h>

namespace anynpu::torch_ext::compat {

// Only views that change the dtype or conjugate have a view function.
bool is_real_view_of_complex(const at::Tensor& tensor) {
  const auto type = tensor.scalar_type();
  if (type != at::kFloat && type != at::kDouble && type != at::kHalf) return false;
  if (tensor.dim() == 0 || tensor.size(-1) != 2 || tensor.stride(-1) != 1) return false;
  const auto* view = torch::autograd::impl::get_view_autograd_meta(tensor);
  return view != nullptr && view->has_bw_view() && view->get_backward_view().has_view_fn();
}

bool can_copy_on_write(const c10::StorageImpl& storage) {
  namespace cow = c10::impl::cow;
  return cow::has_simple_data_ptr(storage) || cow::is_cow_data_ptr(storage.data_ptr());
}

}  // namespace anynpu::torch_ext::compat
