#include "bridge.h"

#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <atomic>

namespace anynpu::torch_ext {
namespace {

std::atomic<bool (*)()> interrupt_check = nullptr;

std::atomic<const DeviceOwner*> served_owner = nullptr;

const DeviceOwner& device_owner() {
  const DeviceOwner* owner = served_owner.load(std::memory_order_acquire);
  TORCH_CHECK_VALUE(owner != nullptr, "anynpu got a tensor on the device '",
                    c10::get_privateuse1_backend(), "'; call anynpu.enable_device() first");
  return *owner;
}

Context context_on(const Plugin& plugin) {
  return {.plugin = &plugin,
          .threads = at::in_parallel_region() ? 1 : at::get_num_threads(),
          .interrupted = interrupt_check.load(std::memory_order_relaxed)};
}

}  // namespace

std::optional<anynpu_dtype> find_dtype(c10::ScalarType type) {
  using enum c10::ScalarType;
  // In the order of anynpu_dtype.
  static constexpr std::array kTypes{Bool,
                                     Byte,
                                     Char,
                                     UInt16,
                                     Short,
                                     UInt32,
                                     Int,
                                     UInt64,
                                     Long,
                                     Half,
                                     BFloat16,
                                     Float,
                                     Double,
                                     Float8_e4m3fn,
                                     Float8_e5m2,
                                     Float8_e4m3fnuz,
                                     Float8_e5m2fnuz,
                                     Float8_e8m0fnu,
                                     Float4_e2m1fn_x2,
                                     ComplexHalf,
                                     ComplexFloat,
                                     ComplexDouble};
  static_assert(kTypes.size() == kDtypes.size());
  const auto* found = std::ranges::find(kTypes, type);
  if (found == kTypes.end()) return std::nullopt;
  return static_cast<anynpu_dtype>(found - kTypes.begin());
}

anynpu_dtype to_dtype(c10::ScalarType type) {
  const auto dtype = find_dtype(type);
  TORCH_CHECK_TYPE(dtype, "anynpu does not support the dtype ", type);
  return *dtype;
}

void serve_device(DeviceOwner owner) { served_owner = new DeviceOwner(std::move(owner)); }

void check_plain_memory(const at::TensorBase& tensor) {
  if (!tensor.is_privateuseone()) return;
  const DeviceOwner& owner = device_owner();
  const c10::ScalarType type = tensor.scalar_type();
  TORCH_CHECK_TYPE(std::ranges::count(owner.emulated_dtypes, type) == 0, owner.name, " stores ",
                   c10::getDtypeNames(type).first,
                   " with half of its bits; convert the tensor to the narrower dtype");
  if (owner.layout_op.empty()) return;
  const int64_t layout = call_op(owner.layout_op.c_str(), {at::Tensor(tensor)}).toInt();
  TORCH_CHECK_VALUE(std::ranges::count(owner.plain_layouts, layout) != 0, "a tensor has ",
                    owner.name, "'s private layout ", layout, "; ", owner.layout_remedy);
}

void* data_of(const at::TensorBase& tensor) {
  check_plain_memory(tensor);
  return tensor.data_ptr();
}

Tensor view_of(const at::TensorBase& tensor) {
  TORCH_CHECK_VALUE(tensor.dim() <= ANYNPU_MAX_DIMS, "a tensor has ", tensor.dim(),
                    " dims; expected at most ", ANYNPU_MAX_DIMS);
  Tensor view{.data = data_of(tensor),
              .dtype = to_dtype(tensor.scalar_type()),
              .dims = static_cast<int32_t>(tensor.dim())};
  std::ranges::copy(tensor.sizes(), view.shape);
  std::ranges::copy(tensor.strides(), view.strides);
  return view;
}

Context context_for(c10::Device device) {
  if (device.is_cpu()) return context_on(host_plugin());
  TORCH_CHECK_VALUE(device.is_privateuseone(), "anynpu got a tensor on ", device,
                    "; expected the CPU or the device from anynpu.enable_device()");
  return context_for(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
}

Context context_for(c10::Stream stream) {
  const DeviceOwner& owner = device_owner();
  Context context = context_on(configured_plugin());
  context.device = stream.device_index();  // NOLINT(bugprone-signed-char-misuse)
  context.stream = static_cast<anynpu_stream*>(
      owner.stream_handle != nullptr ? owner.stream_handle(&stream) : stream.native_handle());
  return context;
}

void set_interrupt_check(bool (*interrupted)()) { interrupt_check = interrupted; }

c10::IValue call_op(const char* name, std::vector<c10::IValue> arguments) {
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  op.schema().checkAndNormalizeInputs(arguments);
  op.callBoxed(arguments);
  return std::move(arguments.at(0));
}

void raise(const Error& error) {
  switch (error.status()) {
    case ANYNPU_INVALID_ARGUMENT:
      C10_THROW_ERROR(ValueError, error.what());
    case ANYNPU_UNSUPPORTED:
      C10_THROW_ERROR(NotImplementedError, error.what());
    case ANYNPU_OUT_OF_MEMORY:
      C10_THROW_ERROR(OutOfMemoryError, error.what());
    case ANYNPU_TIMEOUT:
    case ANYNPU_PEER_FAILED:
    case ANYNPU_MISMATCH:
    case ANYNPU_ABORTED:
      C10_THROW_ERROR(DistBackendError, error.what());
    default:
      C10_THROW_ERROR(Error, error.what());
  }
}

}  // namespace anynpu::torch_ext
