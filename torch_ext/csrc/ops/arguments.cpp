#include "ops/arguments.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/accumulate.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>
#include <ranges>

#include "bridge.h"

namespace anynpu::torch_ext {
namespace {

constexpr uintptr_t kHugePage = uintptr_t{2} << 20;

std::string dtype_name(c10::ScalarType type) { return std::string(c10::getDtypeNames(type).first); }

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
      block = std::make_unique<Block>(c10::GetCPUAllocator()->allocate(bytes), bytes);
      advise(block->memory.get(), bytes, MADV_HUGEPAGE);
    }
    void* data = block->memory.get();
    return {data, block.release(), &release, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static constexpr size_t kVeryLarge = size_t{32} << 20;

  struct Block {
    c10::DataPtr memory;
    size_t bytes;
  };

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

  static void release(void* context) {
    auto* block = static_cast<Block*>(context);
    if (block->bytes >= kVeryLarge) advise(block->memory.get(), block->bytes, MADV_FREE);
    keep(block);
  }

  static inline std::array<std::atomic<Block*>, 4> kept{};
};

}  // namespace

void Checks::dtype(Argument argument, std::initializer_list<c10::ScalarType> allowed) const {
  const auto type = argument.tensor.scalar_type();
  TORCH_CHECK_TYPE(std::ranges::find(allowed, type) != allowed.end(), op_, ": ", argument.name,
                   " has dtype ", dtype_name(type), "; expected one of ",
                   join(allowed | std::views::transform(dtype_name)));
}

void Checks::same_dtype(Argument argument, Argument other) const {
  TORCH_CHECK_TYPE(argument.tensor.scalar_type() == other.tensor.scalar_type(), op_, ": ",
                   argument.name, " has dtype ", dtype_name(argument.tensor.scalar_type()),
                   "; expected ", dtype_name(other.tensor.scalar_type()), " to match ", other.name);
}

void Checks::same_device(Argument argument, Argument other) const {
  TORCH_CHECK_VALUE(argument.tensor.device() == other.tensor.device(), op_, ": ", argument.name,
                    " is on device ", argument.tensor.device(), "; expected ",
                    other.tensor.device(), " to match ", other.name);
}

void Checks::dims(Argument argument, int64_t count) const {
  TORCH_CHECK_VALUE(argument.tensor.dim() == count, op_, ": ", argument.name, " has shape ",
                    argument.tensor.sym_sizes(), "; expected ", count, "-D");
}

void Checks::min_dims(Argument argument, int64_t count) const {
  TORCH_CHECK_VALUE(argument.tensor.dim() >= count, op_, ": ", argument.name, " has shape ",
                    argument.tensor.sym_sizes(), "; expected at least ", count, "-D");
}

void Checks::shape(Argument argument, c10::SymIntArrayRef expected, std::string_view why) const {
  const auto equal = [](const c10::SymInt& a, const c10::SymInt& b) {
    return a.sym_eq(b).expect_true(__FILE__, __LINE__);
  };
  TORCH_CHECK_VALUE(std::ranges::equal(argument.tensor.sym_sizes(), expected, equal), op_, ": ",
                    argument.name, " has shape ", argument.tensor.sym_sizes(), "; expected ",
                    expected, " ", why);
}

void Checks::multiple_of(Argument argument, int64_t dim, int64_t step, std::string_view why) const {
  const c10::SymInt rest = argument.tensor.sym_size(dim) % step;
  TORCH_CHECK_VALUE(rest.sym_eq(0).expect_true(__FILE__, __LINE__), op_, ": ", argument.name,
                    " has shape ", argument.tensor.sym_sizes(), "; expected dim ", dim,
                    " to be a multiple of ", step, ", ", why);
}

size_t Checks::choice(std::string_view name, std::string_view value,
                      std::initializer_list<std::string_view> choices) const {
  const auto* found = std::ranges::find(choices, value);
  TORCH_CHECK_VALUE(found != choices.end(), op_, ": ", name, " is '", value, "'; expected one of ",
                    join(choices));
  return found - choices.begin();
}

at::Tensor empty_output(c10::SymIntArrayRef shape, c10::ScalarType dtype, c10::Device device) {
  if (!device.is_cpu()) return at::empty_symint(shape, at::TensorOptions(device).dtype(dtype));
  const c10::IntArrayRef sizes = C10_AS_INTARRAYREF_SLOW(shape);
  const size_t bytes = at::detail::computeStorageNbytesContiguous(sizes, c10::elementSize(dtype));
  if (bytes < 2 * kHugePage) return at::detail::empty_cpu(sizes, dtype);
  static auto* const allocator = new OutputAllocator;  // outlives every tensor
  return at::detail::empty_generic(sizes, allocator, c10::DispatchKeySet(c10::DispatchKey::CPU),
                                   dtype, std::nullopt);
}

Shape with_last_dim(const at::Tensor& tensor, c10::SymInt extent) {
  Shape shape(tensor.sym_sizes().begin(), tensor.sym_sizes().end());
  shape.back() = std::move(extent);
  return shape;
}

at::Tensor as_rows(const at::Tensor& tensor) {
  if (tensor.dim() == 2) return tensor;
  c10::SymInt rows = 1;
  for (int64_t dim = 0; dim + 1 < tensor.dim(); ++dim) rows *= tensor.sym_size(dim);
  return tensor.reshape_symint({rows, tensor.sym_size(-1)});
}

Tensor rows_of(const at::Tensor& contiguous) {
  const auto sizes = contiguous.sizes();
  return contiguous_tensor(data_of(contiguous), to_dtype(contiguous.scalar_type()),
                           {c10::multiply_integers(sizes.begin(), sizes.end() - 1), sizes.back()});
}

}  // namespace anynpu::torch_ext
