// Autocast with CUDA's op lists. Boxed, because a template per op takes minutes to compile.
#include <ATen/autocast_mode.h>

#include <span>

#include "device/kernels.h"
#include "device/streams.h"

namespace anynpu::torch_ext::device {
namespace {

namespace autocast = at::autocast;
using Policy = autocast::CastPolicy;

at::ScalarType target_type(Policy policy, std::span<const c10::IValue> values) {
  if (policy == Policy::fp32) return at::kFloat;
  at::ScalarType type = autocast::get_autocast_dtype(kType);
  if (policy != Policy::promote) return type;
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) {
      type = autocast::prioritize(type, value.toTensor(), kType);
    }
  }
  return type;
}

template <Policy kPolicy>
void cast_and_call(const c10::OperatorHandle& op, c10::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastPrivateUse1);
  const std::span values = std::span(*stack).last(op.schema().arguments().size());
  if constexpr (kPolicy == Policy::fp32_set_opt_dtype) {
    c10::IValue& dtype = values[op.schema().argumentIndexWithName("dtype").value()];
    if (dtype.isNone() && autocast::is_eligible(values[0].toTensor(), kType)) dtype = at::kFloat;
  } else {
    const at::ScalarType type = target_type(kPolicy, values);
    for (c10::IValue& value : values) {
      if (value.isTensor()) {
        value = autocast::cached_cast(type, value.toTensor(), kType);
      } else if (value.isTensorList()) {
        value = autocast::cached_cast(type, at::TensorList(value.toTensorVector()), kType);
      }
    }
  }
  op.callBoxed(stack);
}

template <Policy kPolicy>
void install(torch::Library& library, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&cast_and_call<kPolicy>>());
  }
}

}  // namespace

void install_autocast() {
  constexpr c10::DispatchKey kKey = c10::DispatchKey::AutocastPrivateUse1;
  kernels_for("_", kKey).fallback(torch::CppFunction::makeFallthrough());
  torch::Library& library = kernels_for("aten", kKey);
  // NOLINTBEGIN(bugprone-suspicious-missing-comma): a name and its overload are joined
#define ANYNPU_OP_NAME(op, ...) #op __VA_OPT__("." #__VA_ARGS__),
  install<Policy::lower_precision_fp>(library, {AT_FORALL_LOWER_PRECISION_FP(ANYNPU_OP_NAME)});
  install<Policy::fp32>(library, {AT_FORALL_FP32(ANYNPU_OP_NAME) "norm.Scalar",
                                  "norm.ScalarOpt_dim", "binary_cross_entropy"});
  install<Policy::fp32_set_opt_dtype>(library, {AT_FORALL_FP32_SET_OPT_DTYPE(ANYNPU_OP_NAME)});
  install<Policy::promote>(library, {AT_FORALL_PROMOTE(ANYNPU_OP_NAME)});
#undef ANYNPU_OP_NAME
  // NOLINTEND(bugprone-suspicious-missing-comma)
}

}  // namespace anynpu::torch_ext::device
