// The stream-aware caching allocator behind device tensors and workspace.
#pragma once

#include <cstddef>
#include <memory>

#include "anynpu/registry.h"

namespace anynpu {

// Thread-safe.
class Allocator {
 public:
  // One per plugin and device, never destroyed.
  static Allocator& of(const Plugin& plugin, int device);

  // Memory for work on `stream`. Throws ANYNPU_OUT_OF_MEMORY; returns null for 0 bytes.
  void* allocate(size_t bytes, anynpu_stream* stream);
  // The block may be reused at once on its own stream, and after their work on recorded ones.
  void free(void* data) noexcept;

 private:
  Allocator(const Plugin& plugin, int device) : plugin_(plugin), device_(device) {}

  const Plugin& plugin_;
  int device_;
};

}  // namespace anynpu
