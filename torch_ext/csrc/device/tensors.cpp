// The kernels that never touch elements: allocation, views, and ops that are built from other ops.
#include <ATen/EmptyTensor.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/_lazy_clone_native.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/_to_copy_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/histc.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/native_dropout_native.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>

#include "compat/tensor_internals.h"
#include "device/kernels.h"
#include "device/memory.h"
#include "device/streams.h"
#include "device/transfer.h"

namespace anynpu::torch_ext::device {
namespace {

template <typename T>
using Maybe = std::optional<T>;

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

c10::Device device_for_new(Maybe<at::Device> device, Maybe<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  return resolve(device.value_or(kType));
}

at::Tensor empty(at::IntArrayRef size, Maybe<at::ScalarType> dtype, Maybe<at::Layout>,
                 Maybe<at::Device> device, Maybe<bool> pinned, Maybe<at::MemoryFormat> format) {
  const c10::DeviceGuard guard(device_for_new(device, pinned));
  return at::detail::empty_generic(size, device_allocator(), kKeys, c10::dtype_or_default(dtype),
                                   format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, Maybe<at::ScalarType> dtype,
                         Maybe<at::Layout>, Maybe<at::Device> device, Maybe<bool> pinned) {
  const c10::DeviceGuard guard(device_for_new(device, pinned));
  return at::detail::empty_strided_generic(size, stride, device_allocator(), kKeys,
                                           c10::dtype_or_default(dtype));
}

at::Tensor zero_tensor(at::IntArrayRef size, Maybe<at::ScalarType> dtype, Maybe<at::Layout> layout,
                       Maybe<at::Device> device, Maybe<bool> pinned) {
  return empty(size, dtype, layout, device, pinned, std::nullopt).zero_();
}

// The CPU's resize_ and set_ are right for any device once the storage is large enough.
void make_room(const c10::Storage& storage, size_t itemsize, int64_t offset, at::IntArrayRef size,
               at::IntArrayRef stride = {}) {
  const auto negative = [](int64_t value) { return value < 0; };
  if (std::ranges::any_of(size, [](int64_t extent) { return extent <= 0; })) return;
  if (offset < 0 || std::ranges::any_of(stride, negative)) return;
  const size_t bytes = stride.empty()
                           ? at::detail::computeStorageNbytesContiguous(size, itemsize, offset)
                           : at::detail::computeStorageNbytes(size, stride, itemsize, offset);
  if (bytes > storage.nbytes()) resize_storage(storage, bytes);
}

const at::Tensor& resize(const at::Tensor& self, at::IntArrayRef size,
                         Maybe<at::MemoryFormat> format) {
  if (self.sizes() != size) make_room(self.storage(), self.itemsize(), self.storage_offset(), size);
  return at::native::resize_(self, size, format);
}

at::Tensor& set_storage(at::Tensor& self, at::Storage source, int64_t offset, at::IntArrayRef size,
                        at::IntArrayRef stride) {
  if (source.device() == self.device()) make_room(source, self.itemsize(), offset, size, stride);
  return at::native::set_storage_cpu_(self, std::move(source), offset, size, stride);
}

at::Tensor& set_empty(at::Tensor& self) { return self.set_(self.new_empty({0})); }

void record_stream(at::Tensor& self, at::Stream stream) {
  c10::getDeviceAllocator(kType)->recordStream(self.storage().data_ptr(), stream);
}

// PyTorch's own code, such as ZeroRedundancyOptimizer, reads the result of
// to("cpu", non_blocking=True) without waiting.
at::Tensor to_copy(const at::Tensor& self, Maybe<at::ScalarType> dtype, Maybe<at::Layout> layout,
                   Maybe<at::Device> device, Maybe<bool> pinned, bool non_blocking,
                   Maybe<at::MemoryFormat> format) {
  at::Tensor copy = at::native::_to_copy(self, dtype, layout, device, pinned, non_blocking, format);
  if (non_blocking && copy.is_cpu() && self.is_privateuseone()) {
    wait_until_readable(copy, self.device());
  }
  return copy;
}

// Copy-on-write knows nothing of streams, and cannot share memory that another library owns. In
// those cases the copy is made at once.
at::Tensor lazy_clone(const at::Tensor& self) {
  const c10::DeviceGuard guard(self.device());
  c10::StorageImpl& storage = *self.storage().unsafeGetStorageImpl();
  if (host_memory() && compat::can_copy_on_write(storage)) {
    // The copy is made at the first write, when another device may be current.
    storage.set_allocator(device_allocator(self.device().index()));
    return at::native::_lazy_clone(self);
  }
  c10::Storage copy(c10::Storage::use_byte_size_t(), storage.nbytes(),
                    device_allocator()->clone(storage.data(), storage.nbytes()), device_allocator(),
                    /*resizable=*/true);
  auto clone =
      at::detail::make_tensor<c10::TensorImpl>(std::move(copy), self.key_set(), self.dtype());
  clone.unsafeGetTensorImpl()->set_sizes_and_strides(self.sizes(), self.strides(),
                                                     self.storage_offset());
  return clone;
}

// Allows `parameter.data = ...` between the CPU and the device. FSDP needs that, and without it
// Module.to() replaces the parameters, which unties shared weights.
bool may_swap_data(const at::Tensor& self, const at::Tensor& from) {
  const auto is_plain = [](c10::DispatchKeySet keys) {
    return keys.has(c10::DispatchKey::CPU) || keys.has(c10::DispatchKey::PrivateUse1);
  };
  return (is_plain(self.key_set()) && is_plain(from.key_set())) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

// nn.LSTM and nn.GRU call fused cells on any accelerator, and the CPU has none. The last result
// is a workspace for the fused backward, which autograd never needs here.
at::Tensor biased(const at::Tensor& gates, const Maybe<at::Tensor>& bias) {
  return bias && bias->defined() ? gates.add(*bias) : gates;
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> lstm_cell(const at::Tensor& input_gates,
                                                         const at::Tensor& hidden_gates,
                                                         const at::Tensor& cell,
                                                         const Maybe<at::Tensor>& input_bias,
                                                         const Maybe<at::Tensor>& hidden_bias) {
  const auto gates =
      biased(input_gates, input_bias).add(biased(hidden_gates, hidden_bias)).chunk(4, 1);
  const at::Tensor next = gates[1].sigmoid().mul(cell).add(gates[0].sigmoid().mul(gates[2].tanh()));
  return {gates[3].sigmoid().mul(next.tanh()), next, cell.new_empty({0})};
}

std::tuple<at::Tensor, at::Tensor> gru_cell(const at::Tensor& input_gates,
                                            const at::Tensor& hidden_gates, const at::Tensor& state,
                                            const Maybe<at::Tensor>& input_bias,
                                            const Maybe<at::Tensor>& hidden_bias) {
  const auto input = biased(input_gates, input_bias).chunk(3, 1);
  const auto hidden = biased(hidden_gates, hidden_bias).chunk(3, 1);
  const at::Tensor reset = input[0].add(hidden[0]).sigmoid();
  const at::Tensor update = input[1].add(hidden[1]).sigmoid();
  const at::Tensor candidate = input[2].add(reset.mul(hidden[2])).tanh();
  return {state.sub(candidate).mul(update).add(candidate), state.new_empty({0})};
}

// The CPU's kernel lacks integers, which models count on other devices, as to route among experts.
at::Tensor histc(const at::Tensor& self, int64_t bins, const at::Scalar& min,
                 const at::Scalar& max) {
  const bool is_integral = c10::isIntegralType(self.scalar_type(), /*includeBool=*/false);
  const at::Tensor values = is_integral ? self.to(at::kDouble) : self;
  at::Tensor counts = values.new_empty({0});
  return at::histc_out(counts, values, bins, min, max).to(self.scalar_type());
}

}  // namespace

void install_tensor_kernels() {
  namespace native = at::native;
  torch::Library& library = kernels_for("aten", c10::DispatchKey::PrivateUse1);
  library.impl("empty.memory_format", TORCH_FN(empty));
  library.impl("empty_strided", TORCH_FN(empty_strided));
  library.impl("_efficientzerotensor", TORCH_FN(zero_tensor));
  library.impl("resize_", TORCH_FN(resize));
  library.impl("set_", TORCH_FN(set_empty));
  library.impl("set_.source_Storage", TORCH_FN(native::set_));
  library.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
  library.impl("set_.source_Tensor", TORCH_FN(native::set_tensor_));
  library.impl("is_set_to", TORCH_FN(native::is_set_to));
  library.impl("record_stream", TORCH_FN(record_stream));
  library.impl("_lazy_clone", TORCH_FN(lazy_clone));
  if (!host_memory()) library.impl("_to_copy", TORCH_FN(to_copy));

  library.impl("as_strided", TORCH_FN(native::as_strided_tensorimpl));
  library.impl("view", TORCH_FN(native::view));
  library.impl("_reshape_alias", TORCH_FN(native::_reshape_alias));
  library.impl("unfold", TORCH_FN(native::unfold));
  library.impl("view_as_real", TORCH_FN(native::view_as_real));
  library.impl("view_as_complex", TORCH_FN(native::view_as_complex));

  // It has no generator argument, so as a fallback it would draw from the CPU's.
  library.impl("native_dropout", TORCH_FN(native::native_dropout_cpu));
  // Attention then takes the CPU's flash kernel instead of building the whole score matrix.
  library.impl("_fused_sdp_choice", TORCH_FN(native::_fused_sdp_choice_cpp));
  native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(native::_fused_sdp_choice_cpp);

  library.impl("histc", TORCH_FN(histc));

  // Keeps nn.TransformerEncoder, its only caller, from turning padded batches into nested tensors.
  library.impl("_nested_tensor_from_mask_left_aligned",
               [](const at::Tensor&, const at::Tensor&) { return false; });

  // These also stand in for autograd, so that it and tensor subclasses see only what they call.
  for (auto* level : {&library, &kernels_for("aten", c10::DispatchKey::AutogradPrivateUse1)}) {
    level->impl("_has_compatible_shallow_copy_type", TORCH_FN(may_swap_data));
    level->impl("_thnn_fused_lstm_cell", TORCH_FN(lstm_cell));
    level->impl("_thnn_fused_gru_cell", TORCH_FN(gru_cell));
  }
}

}  // namespace anynpu::torch_ext::device
