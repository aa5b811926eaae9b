// The stream-aware caching allocator behind device tensors, pinned memory and workspace.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "anynpu/registry.h"

namespace anynpu {

struct Gauge {
  int64_t current = 0;
  int64_t peak = 0;
  int64_t added = 0;
  int64_t removed = 0;
};

struct MemoryStats {
  Gauge blocks;  // held by callers
  Gauge requested_bytes;
  Gauge allocated_bytes;  // as rounded
  Gauge active_bytes;     // the same, plus freed blocks that a stream may still use
  Gauge segments;         // held from the plugin
  Gauge reserved_bytes;
  int64_t retries = 0;  // allocations that had to empty the cache
  int64_t failures = 0;
};

// Thread-safe, and usable in a forked child.
class Allocator {
 public:
  // One of each per plugin and device, never destroyed.
  static Allocator& of(const Plugin& plugin, int device);
  // Page-locked host memory. Allocate it for the null stream and record every copy.
  static Allocator& pinned(const Plugin& plugin, int device);
  // For the temporaries of CPU tensors, where no caller expects a cache or can empty it. It keeps
  // only a few tens of MiB of what is freed. The plugin must have host memory.
  static Allocator& scratch(const Plugin& plugin);
  // The same for large CPU results. It keeps room for a few of the largest, since the system has to
  // zero fresh pages; those of very large ones the system may still take.
  static Allocator& results(const Plugin& plugin);

  // Memory for work on `stream`. Throws ANYNPU_OUT_OF_MEMORY; returns null for 0 bytes.
  void* allocate(size_t bytes, anynpu_stream* stream);
  // The block may be reused at once on its own stream, and after their work on recorded ones.
  // Like record_stream(), it does nothing and returns false unless allocate() gave this pointer.
  bool free(void* data) noexcept;
  // Notes that `stream`, a stream of `device`, uses the block. The stream must outlive the block.
  bool record_stream(const void* data, int device, anynpu_stream* stream);
  // Whether the address lies anywhere in this allocator's memory.
  [[nodiscard]] bool contains(const void* address) const;

  // Waits for the device and gives every unused segment back to the plugin.
  void empty_cache();
  // Gives back the unused segments of a stream whose work has finished.
  void release_stream(anynpu_stream* stream);

  [[nodiscard]] MemoryStats stats() const;
  void reset_peak_stats();
  void reset_accumulated_stats();

 private:
  struct State;
  enum class Purpose : uint8_t { kDevice, kPinned, kScratch, kResults };

  Allocator(const Plugin& plugin, int device, Purpose purpose);
  static Allocator& find(const Plugin& plugin, int device, Purpose purpose);

  std::unique_ptr<State> state_;
};

}  // namespace anynpu
