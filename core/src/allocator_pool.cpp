#include "allocator_pool.h"

#include <iterator>

namespace anynpu {
namespace {

void absorb_next(Block* block) {
  const Block* next = block->next;
  block->size += next->size;
  block->next = next->next;
  if (block->next != nullptr) block->next->previous = block;
  delete next;
}

}  // namespace

void BlockPool::add(const Segment& segment) {
  auto* data = static_cast<std::byte*>(segment.data);
  segments_.emplace(data, segment.size);
  free_.insert(new Block{.kind = segment.kind, .size = segment.size, .data = data});
}

Block* BlockPool::take(BlockClass kind, size_t size) {
  Block wanted{.kind = kind, .size = size};
  const auto found = free_.lower_bound(&wanted);
  if (found == free_.end() || (*found)->kind != kind) return nullptr;
  Block* block = *found;
  free_.erase(found);
  if (block->size > size) {
    auto* rest = new Block{.kind = block->kind,
                           .size = block->size - size,
                           .data = block->data + size,
                           .previous = block,
                           .next = block->next};
    if (rest->next != nullptr) rest->next->previous = rest;
    block->next = rest;
    block->size = size;
    free_.insert(rest);
  }
  block->holds = 1;
  return block;
}

void BlockPool::give_back(Block* block) noexcept {
  if (block->next != nullptr && block->next->holds == 0) {
    free_.erase(block->next);
    absorb_next(block);
  }
  if (block->previous != nullptr && block->previous->holds == 0) {
    block = block->previous;
    free_.erase(block);
    absorb_next(block);
  }
  free_.insert(block);
}

bool BlockPool::contains(const void* address) const {
  const auto* byte = static_cast<const std::byte*>(address);
  const auto after = segments_.upper_bound(byte);
  if (after == segments_.begin()) return false;
  const auto [start, size] = *std::prev(after);
  return byte < start + size;
}

}  // namespace anynpu
