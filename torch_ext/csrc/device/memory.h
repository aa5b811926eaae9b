// Offers core's allocators to PyTorch, for device and pinned memory.
#pragma once

#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

namespace anynpu::torch_ext::device {

void install_allocators();

// Allocates for the current device and stream.
c10::Allocator* device_allocator();
// The same for one device, whichever is current.
c10::Allocator* device_allocator(c10::DeviceIndex index);
c10::Allocator* pinned_allocator();
c10::Device device_holding(const void* address);
bool is_pinned(const void* address);
// Keeps pinned memory from reuse until the stream has passed; false if it is not ours to keep.
bool hold_pinned(const c10::Storage& storage, c10::Stream stream);

// Keeps the contents that fit.
void resize_storage(const c10::Storage& storage, size_t bytes);

// Where device memory is host-addressable, CPU tensors that this thread allocates meanwhile live
// in the device's cache. So a CPU kernel's results need no copy and show in the statistics.
class LendDeviceMemory {
 public:
  explicit LendDeviceMemory(c10::Device device);
  LendDeviceMemory(const LendDeviceMemory&) = delete;
  LendDeviceMemory& operator=(const LendDeviceMemory&) = delete;
  ~LendDeviceMemory();

 private:
  c10::DeviceIndex before_;
};

}  // namespace anynpu::torch_ext::device
