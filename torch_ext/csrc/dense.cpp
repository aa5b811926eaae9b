#include "dense.h"

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>

#include "anynpu/allocator.h"
#include "anynpu/ops.h"
#include "bridge.h"

namespace anynpu::torch_ext {
namespace {

// With 4 KiB pages, first touching a large tensor can take a third as long as computing it. Core's
// caches of host memory have huge pages, and keep some of what is freed for the next tensor.
template <anynpu::Allocator& Cache(const Plugin&)>
class LargeTensorAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* data = translate_errors([&] { return cache().allocate(bytes, nullptr); });
    return {data, data, [](void* block) { cache().free(block); }, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static anynpu::Allocator& cache() { return Cache(host_plugin()); }
};

template <anynpu::Allocator& Cache(const Plugin&)>
at::Tensor empty_from(c10::SymIntArrayRef shape, c10::ScalarType dtype, c10::Device device) {
  if (!device.is_cpu()) return at::empty_symint(shape, at::TensorOptions(device).dtype(dtype));
  const c10::IntArrayRef sizes = C10_AS_INTARRAYREF_SLOW(shape);
  const size_t bytes = at::detail::computeStorageNbytesContiguous(sizes, c10::elementSize(dtype));
  if (bytes < 2 * kHugePage) return at::detail::empty_cpu(sizes, dtype);
  static auto* const allocator = new LargeTensorAllocator<Cache>;  // outlives every tensor
  return at::detail::empty_generic(sizes, allocator, c10::DispatchKeySet(c10::DispatchKey::CPU),
                                   dtype, std::nullopt);
}

}  // namespace

at::Tensor empty_dense(c10::SymIntArrayRef shape, c10::ScalarType dtype, c10::Device device) {
  return empty_from<Allocator::results>(shape, dtype, device);
}

at::Tensor empty_dense_like(const at::Tensor& tensor) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return empty_from<Allocator::scratch>(tensor.sym_sizes(), tensor.scalar_type(), tensor.device());
}

void assign(const at::Tensor& to, const at::Tensor& from) {
  // The cpu plugin transposes several times as fast as ATen. The device's copy_ goes there anyway.
  if (to.is_cpu() && !is_lazy(to) && !is_lazy(from) && find_dtype(to.scalar_type()) &&
      to.dim() <= ANYNPU_MAX_DIMS && at::has_internal_overlap(to) != at::MemOverlap::Yes) {
    translate_errors([&] { copy(view_of(from), view_of(to), context_for(to.device())); });
  } else {
    const at::AutoDispatchBelowADInplaceOrView guard;
    to.copy_(from);
  }
}

bool is_dense(const at::Tensor& tensor) { return tensor.is_contiguous() && !is_lazy(tensor); }

at::Tensor dense_copy(const at::Tensor& tensor) {
  at::Tensor dense = empty_dense_like(tensor);
  assign(dense, tensor);
  return dense;
}

}  // namespace anynpu::torch_ext
