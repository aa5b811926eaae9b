#include "device/fallback.h"

#include <c10/core/DeviceGuard.h>

#include <span>

#include "bridge.h"
#include "device/generator.h"
#include "device/memory.h"
#include "device/mirror.h"
#include "device/optimizers.h"
#include "device/streams.h"

namespace anynpu::torch_ext::device {
namespace {

// Dispatch has passed these already; the CPU kernel's own calls must not meet them again.
constexpr c10::DispatchKeySet kPassedKeys =
    c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset;

bool holds_tensors(const c10::IValue& value) {
  return value.isTensorList() || value.isOptionalTensorList();
}

template <typename Visit>
void visit_tensors(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (holds_tensors(value)) {
    for (const c10::IValue& item : value.toListRef()) visit_tensors(item, visit);
  }
}

template <typename Map>
void replace_tensors(c10::IValue& value, const Map& map) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = map(value.toTensor());
  } else if (holds_tensors(value)) {
    // A list may be shared with the caller.
    c10::impl::GenericList list(value.toList().elementType());
    list.reserve(value.toListRef().size());
    for (c10::IValue item : value.toListRef()) {
      replace_tensors(item, map);
      list.push_back(std::move(item));
    }
    value = list;
  }
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

// Batch norm and run_fused_optimizer() update these although the schemas do not say so.
bool is_written_unannounced(const c10::Argument& argument) {
  return argument.name().starts_with("running_") || argument.name() == "found_inf";
}

// Beside device tensors, PyTorch allows CPU scalars, indices and sequence lengths.
bool may_be_on_cpu(const at::Tensor& tensor, const c10::Argument& argument,
                   const c10::IValue& value) {
  return (tensor.dim() == 0 && !is_written(argument)) || value.isOptionalTensorList() ||
         argument.name().ends_with("_lengths");
}

bool takes_generator(const c10::Argument& argument) {
  const auto* optional = argument.type()->castRaw<c10::OptionalType>();
  return optional != nullptr && optional->getElementType()->kind() == c10::TypeKind::GeneratorType;
}

c10::Device device_of(std::span<const c10::IValue> values) {
  std::optional<c10::Device> device;
  for (const c10::IValue& value : values) {
    if (value.isDevice() && value.toDevice().type() == kType) device = value.toDevice();
    visit_tensors(value, [&](const at::Tensor& tensor) {
      if (!device && tensor.is_privateuseone()) device = tensor.device();
    });
    if (device) break;
  }
  return resolve(device.value_or(kType));
}

}  // namespace

void run_on_cpu(const c10::OperatorHandle& op, c10::Stack& stack) {
  const c10::FunctionSchema& schema = op.schema();
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU),
                              op.operator_name(), " does not run on npu: it has no CPU kernel");
  const std::span values = std::span(stack).last(schema.arguments().size());
  const c10::Device device = device_of(values);
  const c10::DeviceGuard device_guard(device);
  const c10::impl::ExcludeDispatchKeyGuard key_guard(kPassedKeys);
  const bool crosses_devices = schema.name() == "aten::copy_";

  Mirror mirror(device);
  for (size_t i = 0; i < values.size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    visit_tensors(values[i], [&](const at::Tensor& tensor) {
      TORCH_CHECK(tensor.device() == device || crosses_devices ||
                      (tensor.is_cpu() && may_be_on_cpu(tensor, argument, values[i])),
                  "Expected all tensors to be on the same device, but found at least two devices, ",
                  device, " and ", tensor.device(), " (argument '", argument.name(), "' of ",
                  op.operator_name(), ")");
      if (!tensor.is_cpu())
        mirror.add(tensor, is_written(argument) || is_written_unannounced(argument));
    });
  }
  mirror.open();

  at::Tensor cpu_destination;
  if (crosses_devices && values[0].toTensor().is_cpu()) cpu_destination = values[0].toTensor();
  for (size_t i = 0; i < values.size(); ++i) {
    c10::IValue& value = values[i];
    if (value.isDevice()) {
      value = c10::Device(at::kCPU);
    } else if ((value.isNone() || value.isGenerator()) && takes_generator(schema.arguments()[i])) {
      value = draw_cpu_generator(value.toOptional<at::Generator>(), device);
    } else {
      replace_tensors(value,
                      [&](const at::Tensor& t) { return t.is_cpu() ? t : mirror.twin_of(t); });
    }
  }
  {
    const LendDeviceMemory lend(device);
    if (is_fused_optimizer(schema)) {
      run_fused_optimizer(op, stack);
    } else {
      op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    }
  }
  mirror.close();
  if (cpu_destination.defined()) return;
  for (c10::IValue& result : std::span(stack).last(schema.returns().size())) {
    replace_tensors(result, [&](const at::Tensor& tensor) { return mirror.adopt(tensor); });
  }
}

}  // namespace anynpu::torch_ext::device
