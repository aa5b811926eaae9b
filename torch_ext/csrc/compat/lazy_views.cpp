// Lets lazily conjugated and negated tensors reach the backend as they are. That takes
// kernels of our own for c10d's ops, and PyTorch's internal fallback for other backends.
#include <ATen/native/MathBitsFallback.h>

#include "backend/backend.h"

namespace anynpu::torch_ext {
namespace {

bool goes_to_anynpu(c10::ArrayRef<c10::IValue> arguments) {
  c10::intrusive_ptr<c10d::ProcessGroup> group;
  std::optional<c10::DeviceType> device;
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensor()) {
      device = device.value_or(argument.toTensor().device().type());
    } else if (argument.isTensorList() && !argument.toListRef().empty()) {
      device = device.value_or(argument.toListRef()[0].toTensor().device().type());
    } else if (argument.isCustomClass() && !group) {  // always the first of them
      group = argument.toCustomClass<c10d::ProcessGroup>();
    }
  }
  return group && device && group->hasBackendForDeviceType(*device) &&
         Backend::unwrap(*group->getBackend(*device)) != nullptr;
}

// c10d's schemas don't say which tensors they write. Torch therefore replaces a lazily conjugated
// or negated one with a copy, and the result is lost. Other backends still get that copy.
template <c10::DispatchKey kKey>
void pass_lazy_views(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  struct CopyingFallback final : at::native::MathOpFallback {
    CopyingFallback() : MathOpFallback(kKey, c10::toString(kKey)) {}
    bool is_bit_set(const at::Tensor& tensor) override { return tensor.key_set().has(kKey); }
  };
  if (goes_to_anynpu(torch::jit::last(*stack, op.schema().arguments().size()))) {
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
  } else {
    CopyingFallback().fallback_impl(op, keys, stack);
  }
}

template <c10::DispatchKey kKey>
void register_for_lazy_views(torch::Library& library) {
  for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
    if (!op.name.starts_with("c10d::")) continue;
    library.impl(c10::toString(op).c_str(),
                 torch::CppFunction::makeFromBoxedFunction<&pass_lazy_views<kKey>>());
  }
}

TORCH_LIBRARY_IMPL(c10d, Conjugate, library) {
  register_for_lazy_views<c10::DispatchKey::Conjugate>(library);
}
TORCH_LIBRARY_IMPL(c10d, Negative, library) {
  register_for_lazy_views<c10::DispatchKey::Negative>(library);
}

}  // namespace
}  // namespace anynpu::torch_ext
