// Simulated devices and their memory.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>

namespace sim {

int device_count();
// The current device is per thread; -1 means none.
void set_device(int device);
int current_device();
int required_device();  // refuses a thread that has none
// Refuses a resource (`what`) of another device than the current one.
void require_current(int device, const char* what);

enum class Space { kPageable, kPinned, kDevice };

// Device memory faults when the host touches it. New memory is full of 0xFF bytes, which is NaN in
// the float types, and is aligned to 64 bytes and no more.
void* allocate(Space space, size_t bytes);
// Refuses what allocate() did not return for that space, and flags memory that a Buffer still
// holds.
void release(Space space, void* address);

Space space_of(const void* address);
size_t total_bytes();
size_t free_bytes(int device);

// Checked bytes that the simulator can touch. Queued work keeps its buffers, and that is what marks
// the memory as in use; so descriptors keep addresses instead.
struct Buffer {
  std::shared_ptr<const void> owner;
  std::byte* data = nullptr;
  size_t size = 0;

  [[nodiscard]] Buffer part(size_t offset, size_t bytes) const {
    return {.owner = owner, .data = data + offset, .size = bytes};
  }
  [[nodiscard]] bool overlaps(const Buffer& other) const {
    return size != 0 && other.size != 0 && data < other.data + other.size &&
           other.data < data + size;
  }
  [[nodiscard]] bool is(const Buffer& other) const {
    return data == other.data && size == other.size;
  }
};

// The bytes must lie in one allocation of the current device. 0 bytes are fine at any address.
Buffer device_buffer(const void* address, size_t bytes);
// Pinned memory, which is checked likewise, or pageable memory.
Buffer host_buffer(const void* address, size_t bytes);
// Memory of the simulator's own, for steps inside a fused op.
Buffer scratch_buffer(size_t bytes);

enum class Direction { kHostToHost, kHostToDevice, kDeviceToHost, kDeviceToDevice };

// A checked copy, to run now or to give to a stream. Refuses a direction that contradicts the
// pointers, and partial overlap.
class Copy {
 public:
  Copy(void* to, const void* from, size_t bytes, Direction direction);
  void operator()() const;

 private:
  Buffer to_;
  Buffer from_;
};

}  // namespace sim
