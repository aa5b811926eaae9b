// The ranges of device memory that failed work has left wrong.
#pragma once

#include <cstdint>
#include <map>
#include <memory>

#include "anynpu/error.h"

namespace anynpu {

struct AddressRange {
  AddressRange(const void* data, size_t bytes)
      : begin(reinterpret_cast<uintptr_t>(data)), end(begin + bytes) {}

  uintptr_t begin;
  uintptr_t end;
};

// Not thread-safe.
class LostMemory {
 public:
  using Cause = std::shared_ptr<const Error>;

  void add(AddressRange range, const Cause& cause);
  void remove(AddressRange range);
  // Null if no byte of the range is lost.
  [[nodiscard]] Cause find(AddressRange range) const;

 private:
  struct Loss {
    uintptr_t begin;
    Cause cause;
  };

  std::map<uintptr_t, Loss> by_end_;  // the ranges do not overlap
};

}  // namespace anynpu
