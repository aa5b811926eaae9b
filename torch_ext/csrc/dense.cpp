#include "dense.h"

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>
#include <sys/mman.h>

#include <array>
#include <atomic>
#include <memory>

#include "anynpu/ops.h"
#include "bridge.h"

namespace anynpu::torch_ext {
namespace {

// With 4 KiB pages, first touching a large output can take a third as long as computing it.
void advise(void* data, size_t bytes, int advice) {
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (address + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, advice);
}

// malloc often gives large blocks back to the kernel, which then has to zero the next ones. This
// keeps the last four that were freed; the kernel may still take the pages of very large ones.
class OutputAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    std::unique_ptr<Block> block = take(bytes);
    if (!block) {
      block = std::make_unique<Block>(c10::GetCPUAllocator()->allocate(kHeader + bytes), bytes);
      advise(block->data(), bytes, MADV_HUGEPAGE);
    }
    void* data = block->data();
    block_before(data) = block.release();
    return {data, data, &release, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static constexpr size_t kVeryLarge = size_t{32} << 20;
  // Copy-on-write needs a deleter that takes the data's address, so a header leads to the block.
  static constexpr size_t kHeader = c10::gAlignment;

  struct Block {
    c10::DataPtr memory;
    size_t bytes;

    [[nodiscard]] void* data() const { return static_cast<std::byte*>(memory.get()) + kHeader; }
  };

  static Block*& block_before(void* data) { return static_cast<Block**>(data)[-1]; }

  // If none fits, frees those that the new block is likely to replace, to keep the peak low.
  static std::unique_ptr<Block> take(size_t bytes) {
    std::unique_ptr<Block> found;
    std::array<std::unique_ptr<Block>, kept.size()> others;  // the oldest first
    for (size_t i = 0; i < kept.size(); ++i) {
      std::unique_ptr<Block> block(kept[i].exchange(nullptr));
      const bool fits = block && block->bytes >= bytes && block->bytes - bytes <= bytes / 8;
      (fits && !found ? found : others[kept.size() - 1 - i]) = std::move(block);
    }
    for (auto& block : others) {
      if (block && (found || block->bytes > 2 * bytes)) keep(block.release());
    }
    return found;
  }

  static void keep(Block* block) {
    for (auto& place : kept) {
      if (block != nullptr) block = place.exchange(block);
    }
    delete block;
  }

  static void release(void* data) {
    Block* block = block_before(data);
    if (block->bytes >= kVeryLarge) advise(data, block->bytes, MADV_FREE);
    keep(block);
  }

  static inline std::array<std::atomic<Block*>, 4> kept{};
};

}  // namespace

at::Tensor empty_dense(c10::SymIntArrayRef shape, c10::ScalarType dtype, c10::Device device) {
  if (!device.is_cpu()) return at::empty_symint(shape, at::TensorOptions(device).dtype(dtype));
  const c10::IntArrayRef sizes = C10_AS_INTARRAYREF_SLOW(shape);
  const size_t bytes = at::detail::computeStorageNbytesContiguous(sizes, c10::elementSize(dtype));
  if (bytes < 2 * kHugePage) return at::detail::empty_cpu(sizes, dtype);
  static auto* const allocator = new OutputAllocator;  // outlives every tensor
  return at::detail::empty_generic(sizes, allocator, c10::DispatchKeySet(c10::DispatchKey::CPU),
                                   dtype, std::nullopt);
}

at::Tensor empty_dense_like(const at::Tensor& tensor) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  at::Tensor dense = at::empty(tensor.sizes(), tensor.options());
  if (dense.is_cpu() && dense.nbytes() >= 2 * kHugePage) {
    advise(dense.data_ptr(), dense.nbytes(), MADV_HUGEPAGE);
  }
  return dense;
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
