// Under autocast, the matmul ops run in the lower precision, as torch.mm does.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

namespace anynpu::torch_ext {
namespace {

template <c10::DeviceType Device>
void cast_and_call(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  using namespace at::autocast;
  const c10::impl::ExcludeDispatchKeyGuard guard(
      get_autocast_dispatch_key_from_device_type(Device));
  const auto count = static_cast<ptrdiff_t>(op.schema().arguments().size());
  for (auto argument = stack->end() - count; argument != stack->end(); ++argument) {
    if (!argument->isTensor()) continue;
    *argument = cached_cast(get_autocast_dtype(Device), argument->toTensor(), Device);
  }
  op.callBoxed(stack);
}

template <c10::DeviceType Device>
void lower_precision_on(torch::Library& library, const char* name) {
  library.impl(name,
               torch::dispatch(at::autocast::get_autocast_dispatch_key_from_device_type(Device),
                               torch::CppFunction::makeFromBoxedFunction<cast_and_call<Device>>()));
}

void lower_precision(torch::Library& library, const char* name) {
  lower_precision_on<c10::kCPU>(library, name);
  lower_precision_on<c10::kPrivateUse1>(library, name);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(anynpu, library) { lower_precision(library, "matmul"); }

TORCH_LIBRARY_FRAGMENT(npu, library) {
  for (const char* name : {"matmul_all_reduce", "matmul_reduce_scatter", "all_gather_matmul"}) {
    lower_precision(library, name);
  }
}

}  // namespace anynpu::torch_ext
