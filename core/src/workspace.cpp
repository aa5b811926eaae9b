#include "anynpu/workspace.h"

#include "anynpu/allocator.h"

namespace anynpu {
namespace {

// Work on a device has a stream. Its temporaries share the device's cache with its tensors.
Allocator& allocator_for(const Context& context) {
  const bool on_host = context.stream == nullptr && context.plugin->has(ANYNPU_HOST_MEMORY);
  return on_host ? Allocator::scratch(*context.plugin)
                 : Allocator::of(*context.plugin, context.device);
}

}  // namespace

Workspace::~Workspace() {
  for (void* block : blocks_) allocator_for(context_).free(block);
}

void* Workspace::allocate(size_t bytes) {
  if (bytes == 0) return nullptr;
  void*& block = blocks_.emplace_back();
  block = allocator_for(context_).allocate(bytes, context_.stream);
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
