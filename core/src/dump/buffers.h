// How many inputs and outputs a collective's record has on one rank.
#pragma once

#include <cstddef>

#include "anynpu/plugin.h"

namespace anynpu {

struct BufferCounts {
  size_t inputs;
  size_t outputs;
};

constexpr BufferCounts recorded_buffers(anynpu_collective_kind kind, bool is_root, size_t ranks) {
  const size_t at_root = is_root ? 1 : 0;
  switch (kind) {
    case ANYNPU_BROADCAST:
      return {at_root, 1};
    case ANYNPU_ALL_REDUCE:
      return {1, 1};
    case ANYNPU_REDUCE:
      return {1, at_root};
    case ANYNPU_ALL_GATHER:
      return {1, ranks};
    case ANYNPU_REDUCE_SCATTER:
      return {ranks, 1};
    case ANYNPU_GATHER:
      return {1, at_root * ranks};
    case ANYNPU_SCATTER:
      return {at_root * ranks, 1};
    case ANYNPU_ALL_TO_ALL:
      return {ranks, ranks};
    default:
      return {0, 0};
  }
}

}  // namespace anynpu
