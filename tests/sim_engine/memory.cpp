#include "sim_engine/memory.h"

#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>

#include "sim_engine/control.h"

namespace sim {
namespace {

constexpr size_t kAlignment = 64;

thread_local int this_threads_device = -1;

class Mapping {
 public:
  Mapping(size_t bytes, int protection)
      : size_(bytes + kAlignment),
        base_(mmap(nullptr, size_, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    if (base_ == MAP_FAILED) refuse(Fault::kOutOfMemory, "the host cannot map {} bytes", bytes);
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() { munmap(base_, size_); }

  [[nodiscard]] std::byte* data() const { return static_cast<std::byte*>(base_) + kAlignment; }

 private:
  size_t size_;
  void* base_;
};

struct Block {
  Block(Space space, int device, size_t size)
      : space(space), device(device), size(size), contents(size, PROT_READ | PROT_WRITE) {
    if (space == Space::kDevice) facade.emplace(size, PROT_NONE);
    std::memset(contents.data(), 0xFF, size);
  }

  [[nodiscard]] std::byte* address() const { return (facade ? *facade : contents).data(); }
  [[nodiscard]] const char* kind() const { return facade ? "device_memory" : "pinned_memory"; }

  Space space;
  int device;
  size_t size;
  Mapping contents;
  std::optional<Mapping> facade;  // the addresses that callers see
};

struct Memory {
  std::mutex mutex;
  std::map<const std::byte*, std::shared_ptr<Block>> blocks;
  std::map<int, size_t> used;  // by device
};

Memory& memory() {
  static auto* const instance = new Memory;
  return *instance;
}

std::shared_ptr<Block> block_at(const void* address) {
  const auto* byte = static_cast<const std::byte*>(address);
  const std::scoped_lock lock(memory().mutex);
  auto found = memory().blocks.upper_bound(byte);
  if (found == memory().blocks.begin()) return nullptr;
  --found;
  return byte < found->first + found->second->size ? found->second : nullptr;
}

Buffer part_of(const std::shared_ptr<Block>& block, const void* address, size_t bytes) {
  const size_t offset = static_cast<const std::byte*>(address) - block->address();
  if (bytes > block->size - offset) {
    refuse(Fault::kInvalidArgument, "{} bytes at offset {} overrun an allocation of {}", bytes,
           offset, block->size);
  }
  return {.owner = block, .data = block->contents.data() + offset, .size = bytes};
}

Buffer end_of_copy(const void* address, size_t bytes, bool on_device) {
  require(address != nullptr, "a copy got a null pointer", Fault::kNullPointer);
  require((space_of(address) == Space::kDevice) == on_device,
          "a copy's direction contradicts its pointers", Fault::kWrongDirection);
  if (!on_device) return host_buffer(address, bytes);
  return part_of(block_at(address), address, bytes);  // copies may reach other devices
}

}  // namespace

int device_count() { return static_cast<int>(number_setting("devices", 8)); }

void set_device(int device) {
  if (device < -1 || device >= device_count()) {
    refuse(Fault::kNoSuchDevice, "there is no device {}", device);
  }
  this_threads_device = device;
}

int current_device() { return this_threads_device; }

int required_device() {
  require(this_threads_device >= 0, "this thread has no device", Fault::kNoCurrentDevice);
  return this_threads_device;
}

void require_current(int device, const char* what) {
  if (device == required_device()) return;
  refuse(Fault::kWrongDevice, "{} belongs to device {}, but device {} is current", what, device,
         current_device());
}

void* allocate(Space space, size_t bytes) {
  require(bytes > 0, "cannot allocate 0 bytes");
  const int device = space == Space::kDevice ? required_device() : -1;
  const std::scoped_lock lock(memory().mutex);
  size_t& used = memory().used[device];  // pinned memory is limited like a device of its own
  if (bytes > total_bytes() || used > total_bytes() - bytes) {
    refuse(Fault::kOutOfMemory, "no room for {} bytes", bytes);
  }
  const auto block = std::make_shared<Block>(space, device, bytes);
  memory().blocks[block->address()] = block;
  used += bytes;
  count_live(block->kind(), 1);
  return block->address();
}

void release(Space space, void* address) {
  const std::scoped_lock lock(memory().mutex);
  const auto found = memory().blocks.find(static_cast<std::byte*>(address));
  if (found == memory().blocks.end() || found->second->space != space) {
    refuse(Fault::kInvalidArgument, "{} is not a live allocation of this kind", address);
  }
  const Block& block = *found->second;
  if (space == Space::kDevice) require_current(block.device, "the memory");
  if (found->second.use_count() > 1) {
    flag(std::format("{} was freed while queued work uses it", block.kind()));
  }
  memory().used[block.device] -= block.size;
  count_live(block.kind(), -1);
  memory().blocks.erase(found);
}

Space space_of(const void* address) {
  const auto block = block_at(address);
  return block ? block->space : Space::kPageable;
}

size_t total_bytes() { return static_cast<size_t>(number_setting("memory_mib", 4096)) << 20U; }

size_t free_bytes(int device) {
  const std::scoped_lock lock(memory().mutex);
  return total_bytes() - std::min(total_bytes(), memory().used[device]);
}

Buffer device_buffer(const void* address, size_t bytes) {
  if (bytes == 0) return {};
  require(address != nullptr, "a device pointer is null", Fault::kNullPointer);
  const auto block = block_at(address);
  if (!block || block->space != Space::kDevice) {
    refuse(Fault::kInvalidArgument, "{} is not device memory", address);
  }
  require_current(block->device, "the memory");
  return part_of(block, address, bytes);
}

Buffer host_buffer(const void* address, size_t bytes) {
  require(address != nullptr, "a host pointer is null", Fault::kNullPointer);
  const auto block = block_at(address);
  if (!block) return {.data = static_cast<std::byte*>(const_cast<void*>(address)), .size = bytes};
  require(block->space == Space::kPinned, "device memory was passed as host memory");
  return part_of(block, address, bytes);
}

Buffer scratch_buffer(size_t bytes) {
  const auto owner = std::make_shared<std::byte[]>(bytes);
  return {.owner = owner, .data = owner.get(), .size = bytes};
}

Copy::Copy(void* to, const void* from, size_t bytes, Direction direction) {
  using enum Direction;
  to_ = end_of_copy(to, bytes, direction == kHostToDevice || direction == kDeviceToDevice);
  from_ = end_of_copy(from, bytes, direction == kDeviceToHost || direction == kDeviceToDevice);
  require(to_.is(from_) || !to_.overlaps(from_), "a copy's ends overlap");
}

void Copy::operator()() const { std::memmove(to_.data, from_.data, to_.size); }

}  // namespace sim
