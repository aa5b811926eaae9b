#include "anynpu/staging.h"

#include "anynpu/ops.h"
#include "anynpu/workspace.h"
#include "ops/compose.h"

namespace anynpu {
namespace {

void copy_extent(const Context& context, void* to, const Tensor& from, anynpu_copy_kind kind) {
  copy_and_wait(context, to, from.data, extent_bytes(from), kind);
}

HostTensor download_with_gaps(const Tensor& from, const Context& context) {
  HostTensor host{std::make_unique_for_overwrite<std::byte[]>(extent_bytes(from)), from};
  host.view.data = host.memory.get();
  copy_extent(context, host.view.data, from, ANYNPU_DEVICE_TO_HOST);
  return host;
}

bool copy_on_device(const Tensor& from, const Tensor& to, const Context& context) {
  return compose(make_op(ANYNPU_OP_COPY, {&from, 1}, {&to, 1}), context);
}

}  // namespace

void copy_and_wait(const Context& context, void* to, const void* from, size_t bytes,
                   anynpu_copy_kind kind) {
  if (bytes > 0) copy_and_wait(context, [&] { copy_bytes(context, to, from, bytes, kind); });
}

HostTensor HostTensor::like(const Tensor& tensor) {
  HostTensor host{.view = contiguous_tensor(nullptr, tensor.dtype, shape_of(tensor))};
  host.memory = std::make_unique_for_overwrite<std::byte[]>(extent_bytes(host.view));
  host.view.data = host.memory.get();
  return host;
}

HostTensor download(const Tensor& from, const Context& context) {
  if (extent_bytes(from) > element_count(from) * size_of(from.dtype)) {
    Workspace workspace(context);
    const Tensor packed = workspace.tensor(from.dtype, shape_of(from));
    if (copy_on_device(from, packed, context)) return download_with_gaps(packed, context);
  }
  return download_with_gaps(from, context);
}

void download(const Tensor& from, const Tensor& to, const Context& context) {
  const bool is_readable = context.plugin->has(ANYNPU_HOST_MEMORY);
  copy(is_readable ? from : download(from, context).view, to, context.on_host());
}

void upload(const Tensor& from, const Tensor& to, const Context& context) {
  if (!is_contiguous(from)) {
    const HostTensor packed = HostTensor::like(from);
    copy(from, packed.view, context.on_host());
    return upload(packed.view, to, context);
  }
  if (is_contiguous(to)) {
    copy_extent(context, to.data, from, ANYNPU_HOST_TO_DEVICE);
    return;
  }
  Workspace workspace(context);
  const Tensor packed = workspace.tensor(to.dtype, shape_of(to));
  copy_extent(context, packed.data, from, ANYNPU_HOST_TO_DEVICE);
  if (copy_on_device(packed, to, context)) return;
  // The device has no strided copy, so the gaps make the round trip too.
  const HostTensor whole = download_with_gaps(to, context);
  copy(from, whole.view, context.on_host());
  copy_extent(context, to.data, whole.view, ANYNPU_HOST_TO_DEVICE);
}

}  // namespace anynpu
