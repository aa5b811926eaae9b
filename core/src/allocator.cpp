#include "anynpu/allocator.h"

#include <map>
#include <mutex>

#include "anynpu/runtime.h"

namespace anynpu {
namespace {

struct Block {
  size_t bytes;
  anynpu_stream* stream;
};
std::mutex mutex;
std::map<void*, Block> blocks;
std::multimap<std::tuple<Allocator*, anynpu_stream*, size_t>, void*> idle;

}  // namespace

Allocator& Allocator::of(const Plugin& plugin, int device) {
  static std::map<std::pair<const Plugin*, int>, Allocator*> all;
  const std::scoped_lock lock(mutex);
  Allocator*& allocator = all[{&plugin, device}];
  if (allocator == nullptr) allocator = new Allocator(plugin, device);
  return *allocator;
}

void* Allocator::allocate(size_t bytes, anynpu_stream* stream) {
  if (bytes == 0) return nullptr;
  bytes = std::bit_ceil(bytes + 512);
  const std::scoped_lock lock(mutex);
  if (auto node = idle.extract({this, stream, bytes})) return node.mapped();
  const DeviceGuard guard(plugin_, device_);
  void* data = nullptr;
  plugin_.check(plugin_.runtime.device_alloc(bytes, &data));
  blocks[data] = {bytes, stream};
  return data;
}

void Allocator::free(void* data) noexcept {
  if (data == nullptr) return;
  const std::scoped_lock lock(mutex);
  idle.emplace(std::tuple(this, blocks[data].stream, blocks[data].bytes), data);
}

}  // namespace anynpu
