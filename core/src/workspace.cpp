#include "anynpu/workspace.h"

#include "anynpu/allocator.h"

namespace anynpu {

Workspace::~Workspace() {
  for (void* block : blocks_) Allocator::of(*context_.plugin, context_.device).free(block);
}

void* Workspace::allocate(size_t bytes) {
  if (bytes == 0) return nullptr;
  void*& block = blocks_.emplace_back();
  block = Allocator::of(*context_.plugin, context_.device).allocate(bytes, context_.stream);
  return block;
}

Tensor Workspace::tensor(anynpu_dtype dtype, std::span<const int64_t> shape) {
  Tensor result = contiguous_tensor(nullptr, dtype, shape);
  result.data = allocate(extent_bytes(result));
  return result;
}

anynpu_call Workspace::call() {
  constexpr Milliseconds kDefaultTimeout = std::chrono::minutes(30);
  return {
      .stream = context_.stream,
      .threads = context_.threads,
      .timeout_ms = (context_.timeout.count() > 0 ? context_.timeout : kDefaultTimeout).count(),
      .user = this,
      .workspace = [](void* self, size_t bytes) noexcept -> void* {
        try {
          return static_cast<Workspace*>(self)->allocate(bytes);
        } catch (const std::exception& error) {
          log(ANYNPU_LOG_WARNING, error.what());
          return nullptr;
        }
      },
      .interrupted = [](void* self) noexcept -> int {
        const auto check = static_cast<Workspace*>(self)->context_.interrupted;
        return check != nullptr && check() ? 1 : 0;
      },
  };
}

}  // namespace anynpu
