// Cuts segments into blocks and joins them again. Pure bookkeeping: no locks, no plugin calls.
#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "anynpu/plugin.h"

namespace anynpu {

// Blocks are reused only within a class. Keeping small blocks apart stops a long-lived one from
// pinning a large segment.
struct BlockClass {
  anynpu_stream* stream = nullptr;
  bool small = false;

  auto operator<=>(const BlockClass&) const = default;
};

struct Block {
  BlockClass kind;
  size_t size = 0;
  std::byte* data = nullptr;
  int holds = 0;              // its owner and the streams that it waits for; 0 while it is free
  Block* previous = nullptr;  // neighbours in the segment
  Block* next = nullptr;
};

struct Segment {
  BlockClass kind;
  void* data;
  size_t size;
};

class BlockPool {
 public:
  void add(const Segment& segment);
  // The first `size` bytes of the smallest free block that fits, with one hold; or null.
  Block* take(BlockClass kind, size_t size);
  void give_back(Block* block) noexcept;

  // Forgets and returns the wholly free segments of the classes that `wanted` accepts.
  template <typename Predicate>
  std::vector<Segment> remove_unused(const Predicate& wanted) {
    std::vector<Segment> removed;
    for (auto entry = free_.begin(); entry != free_.end();) {
      const Block* block = *entry;
      if (block->previous != nullptr || block->next != nullptr || !wanted(block->kind)) {
        ++entry;
        continue;
      }
      removed.push_back({block->kind, block->data, block->size});
      segments_.erase(block->data);
      entry = free_.erase(entry);
      delete block;
    }
    return removed;
  }

  // Shows the null stream's large free blocks, largest first, while `visit` returns true. Best fit
  // takes those last.
  template <typename Visit>
  void visit_free(size_t least_size, const Visit& visit) const {
    Block first_small{.kind = {.small = true}};
    for (auto entry = free_.lower_bound(&first_small); entry != free_.begin();) {
      const Block& block = **--entry;
      if (block.size < least_size || !visit(block)) return;
    }
  }

  [[nodiscard]] bool contains(const void* address) const;

 private:
  struct BestFit {
    bool operator()(const Block* a, const Block* b) const {
      return std::tie(a->kind, a->size, a->data) < std::tie(b->kind, b->size, b->data);
    }
  };

  std::set<Block*, BestFit> free_;
  std::map<const std::byte*, size_t> segments_;
};

}  // namespace anynpu
