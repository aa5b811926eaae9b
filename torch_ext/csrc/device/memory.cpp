#include "device/memory.h"

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <deque>

#include "anynpu/allocator.h"
#include "bridge.h"
#include "device/streams.h"

namespace anynpu::torch_ext::device {
namespace {

Allocator& cache_of(int index) { return Allocator::of(plugin(), index); }
Allocator& pinned_cache() { return Allocator::pinned(plugin(), home_index()); }

// PyTorch's deleters get the bare pointer, so ask each device, the likeliest first.
bool free_if_cached(void* data) {
  for (int step = 0; step < count(); ++step) {
    if (cache_of((home_index() + step) % count()).free(data)) return true;
  }
  return false;
}
void free_device(void* data) { free_if_cached(data); }
void free_pinned(void* data) { pinned_cache().free(data); }

c10::DataPtr allocate_from(Allocator& cache, size_t bytes, anynpu_stream* stream,
                           c10::DeleterFnPtr deleter, c10::Device device) {
  void* data = translate_errors([&] { return cache.allocate(bytes, stream); });
  return {data, data, deleter, device};
}

void copy_on(c10::Device device, void* to, const void* from, size_t bytes) {
  if (bytes == 0) return;
  translate_errors(
      [&] { copy_bytes(context_for(device), to, from, bytes, ANYNPU_DEVICE_TO_DEVICE); });
}

c10::CachingAllocator::Stat stat_of(const Gauge& gauge) {
  return {.current = gauge.current,
          .peak = gauge.peak,
          .allocated = gauge.added,
          .freed = gauge.removed};
}

class NpuAllocator final : public c10::DeviceAllocator {
 public:
  // Without an index it serves the current device.
  explicit NpuAllocator(c10::Device device) : device_(device) {}

  c10::DataPtr allocate(size_t bytes) override {
    const c10::Stream stream = current_stream(device_);
    return allocate_from(cache_of(stream.device_index()), bytes, handle_of(stream), free_device,
                         stream.device());
  }
  c10::DeleterFnPtr raw_deleter() const override { return free_device; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    copy_on(resolve(device_), to, from, bytes);
  }
  bool initialized() override { return true; }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    if (data.device().type() != kType) return;
    cache_of(data.device().index())
        .record_stream(data.get(), stream.device_index(), handle_of(stream));
  }
  void emptyCache(c10::MempoolId_t) override {
    for (c10::DeviceIndex index = 0; index < count(); ++index) {
      if (in_use(index)) translate_errors([&] { cache_of(index).empty_cache(); });
    }
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    const MemoryStats ours = checked_cache(index).stats();
    return {.allocation = {stat_of(ours.blocks)},
            .segment = {stat_of(ours.segments)},
            .allocated_bytes = {stat_of(ours.allocated_bytes)},
            .reserved_bytes = {stat_of(ours.reserved_bytes)},
            .active_bytes = {stat_of(ours.active_bytes)},
            .requested_bytes = {stat_of(ours.requested_bytes)},
            .num_alloc_retries = ours.retries,
            .num_ooms = ours.failures,
            .num_device_alloc = ours.segments.added,
            .num_device_free = ours.segments.removed};
  }
  void resetAccumulatedStats(c10::DeviceIndex index) override {
    checked_cache(index).reset_accumulated_stats();
  }
  void resetPeakStats(c10::DeviceIndex index) override { checked_cache(index).reset_peak_stats(); }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    const anynpu_device_info info =
        translate_errors([&] { return device_info(plugin(), resolve({kType, index}).index()); });
    return {info.free_bytes, info.total_bytes};
  }

 private:
  static anynpu::Allocator& checked_cache(c10::DeviceIndex index) {
    return cache_of(resolve({kType, index}).index());
  }

  c10::Device device_;
};

class PinnedMemory final : public at::HostAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    return allocate_from(pinned_cache(), bytes, nullptr, free_pinned, c10::kCPU);
  }
  c10::DeleterFnPtr raw_deleter() const override { return free_pinned; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  bool record_event(void*, void* block, c10::Stream stream) override {
    return pinned_cache().record_stream(block, stream.device_index(), handle_of(stream));
  }
  void empty_cache() override {
    translate_errors([] { pinned_cache().empty_cache(); });
  }
  at::HostStats get_stats() override {
    const MemoryStats ours = pinned_cache().stats();
    return {.active_requests = stat_of(ours.blocks),
            .active_bytes = stat_of(ours.active_bytes),
            .allocations = stat_of(ours.segments),
            .allocated_bytes = stat_of(ours.reserved_bytes)};
  }
  void reset_accumulated_stats() override { pinned_cache().reset_accumulated_stats(); }
  void reset_peak_stats() override { pinned_cache().reset_peak_stats(); }
};

thread_local c10::DeviceIndex lending_device = -1;
c10::Allocator* plain_cpu_allocator = nullptr;

// Stands in front of the CPU allocator and passes everything on, except inside LendDeviceMemory.
class LendingMemory final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    if (lending_device < 0) return plain_cpu_allocator->allocate(bytes);
    return allocate_from(cache_of(lending_device), bytes, nullptr, free_device, c10::kCPU);
  }
  c10::DeleterFnPtr raw_deleter() const override {
    return [](void* data) {
      if (!free_if_cached(data)) plain_cpu_allocator->raw_deallocate(data);
    };
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

// The allocators are never destroyed: tensors may outlive static objects.
c10::Allocator* device_allocator() {
  static auto* const allocator = new NpuAllocator(kType);
  return allocator;
}

c10::Allocator* device_allocator(c10::DeviceIndex index) {
  static auto* const allocators = [] {
    auto* all = new std::deque<NpuAllocator>();
    for (c10::DeviceIndex i = 0; i < count(); ++i) all->emplace_back(c10::Device(kType, i));
    return all;
  }();
  return &allocators->at(index);
}

c10::Allocator* pinned_allocator() { return at::getHostAllocator(kType); }

void install_allocators() {
  c10::SetAllocator(kType, device_allocator());
  at::setHostAllocator(kType, new PinnedMemory());
  if (host_memory()) {
    plain_cpu_allocator = c10::GetCPUAllocator();
    c10::SetCPUAllocator(new LendingMemory());
  }
}

c10::Device device_holding(const void* address) {
  for (c10::DeviceIndex index = 0; index < count(); ++index) {
    if (cache_of(index).contains(address)) return {kType, index};
  }
  return resolve();
}

bool is_pinned(const void* address) { return pinned_cache().contains(address); }

bool hold_pinned(const c10::Storage& storage, c10::Stream stream) {
  return at::getHostAllocator(kType)->record_event(nullptr, storage.data_ptr().get_context(),
                                                   stream);
}

void resize_storage(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const c10::DeviceGuard guard(storage.device());
  c10::DataPtr data = device_allocator()->allocate(bytes);
  if (storage.data() != nullptr) {
    copy_on(storage.device(), data.get(), storage.data(), std::min(bytes, storage.nbytes()));
    // The old block may belong to another stream than the one that now reads it.
    if (bytes > 0) {
      c10::getDeviceAllocator(kType)->recordStream(storage.data_ptr(), current_stream(kType));
    }
  }
  storage.set_data_ptr(std::move(data));  // unlike the _noswap form, it ends copy-on-write
  storage.set_nbytes(bytes);
}

LendDeviceMemory::LendDeviceMemory(c10::Device device)
    : before_(std::exchange(lending_device, host_memory() ? device.index() : -1)) {}

LendDeviceMemory::~LendDeviceMemory() { lending_device = before_; }

}  // namespace anynpu::torch_ext::device
