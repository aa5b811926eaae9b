#include "device/transfer.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include <algorithm>

#include "anynpu/ops.h"
#include "anynpu/staging.h"
#include "bridge.h"
#include "device/memory.h"
#include "device/streams.h"

namespace anynpu::torch_ext::device {
namespace {

// Whether one run of bytes holds the same elements in both.
bool same_dense_layout(const at::Tensor& a, const at::Tensor& b) {
  if (a.is_contiguous() && b.is_contiguous()) return true;
  return a.is_non_overlapping_and_dense() && a.strides() == b.strides();
}

// The same memory, without lazy conjugation or negation.
at::Tensor bits_of(const at::Tensor& tensor) {
  if (!tensor.is_conj() && !tensor.is_neg()) return tensor;
  at::Tensor bits = tensor.alias();
  bits._set_conj(false);
  bits._set_neg(false);
  return bits;
}

void copy_dense(const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  const c10::Stream stream = current_stream(to.is_cpu() ? from.device() : to.device());
  const Context context = context_for(stream);
  const anynpu_copy_kind kind = to.is_cpu()     ? ANYNPU_DEVICE_TO_HOST
                                : from.is_cpu() ? ANYNPU_HOST_TO_DEVICE
                                                : ANYNPU_DEVICE_TO_DEVICE;
  copy_bytes(context, to.mutable_data_ptr(), from.const_data_ptr(), to.nbytes(), kind);
  if (kind == ANYNPU_DEVICE_TO_DEVICE) return;
  if (!non_blocking || !hold_pinned((to.is_cpu() ? to : from).storage(), stream)) {
    synchronize(context);
  }
}

Route copy_strided(const at::Tensor& to, const at::Tensor& from) {
  if (to.dim() > ANYNPU_MAX_DIMS) {
    Route route = Route::kNative;
    for (int64_t i = 0; i < to.size(0); ++i) {
      route = std::max(route, transfer(to.select(0, i), from.select(0, i)));
    }
    return route;
  }
  if (!find_dtype(to.scalar_type())) {
    const c10::ScalarType plain = to.itemsize() == 1 ? at::kByte : at::kShort;
    return copy_strided(to.view(plain), from.view(plain));
  }
  return copy(view_of(from), view_of(to), context_for(to.device()));
}

at::Tensor empty_on(c10::Device device, const at::Tensor& like) {
  return at::empty_like(like, like.options().device(device));
}

Route move_bits(const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  const bool one_device = to.device() == from.device();
  if (!one_device && !to.is_cpu() && !from.is_cpu()) {
    const at::Tensor staged = empty_on(at::kCPU, from);
    move_bits(staged, from, false);
    move_bits(to, staged, false);
    return Route::kHost;
  }
  if (same_dense_layout(to, from)) {
    copy_dense(to, from, non_blocking);
    return Route::kNative;
  }
  if (one_device) return copy_strided(to, from);

  // Gaps are closed on the device, so that no byte between the elements is moved or overwritten.
  const at::Tensor& on_device = to.is_cpu() ? from : to;
  const bool has_gaps = !on_device.is_non_overlapping_and_dense();
  const at::Tensor staged = empty_on(has_gaps ? on_device.device() : at::kCPU, on_device);
  const auto step = [&](const at::Tensor& target, const at::Tensor& source, bool may_queue) {
    if (!target.is_cpu() || !source.is_cpu()) return move_bits(target, source, may_queue);
    target.copy_(source);
    return Route::kNative;
  };
  if (from.is_cpu() && staged.is_cpu()) wait_until_readable(from, to.device());
  const Route first = step(staged, from, non_blocking && has_gaps);
  return std::max({Route::kComposed, first, step(to, staged, non_blocking && has_gaps)});
}

}  // namespace

Route transfer(const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  if (to.numel() == 0) return Route::kNative;
  return translate_errors([&] { return move_bits(bits_of(to), bits_of(from), non_blocking); });
}

void wait_until_readable(const at::Tensor& host, c10::Device device) {
  if (!is_pinned(host.const_data_ptr())) return;
  translate_errors([&] { synchronize(context_for(device)); });
}

}  // namespace anynpu::torch_ext::device
