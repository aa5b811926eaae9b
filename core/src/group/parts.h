// Views of a collective's buffers.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "anynpu/collective_parts.h"
#include "anynpu/runtime.h"

namespace anynpu::group {

// The type in which reductions accumulate.
constexpr anynpu_dtype widened(anynpu_dtype dtype) {
  return !is_integral(dtype) && dtype != ANYNPU_FLOAT64 ? ANYNPU_FLOAT32 : dtype;
}

// At most `count` elements from `start` on.
inline Span window(const Span& part, anynpu_dtype dtype, size_t start, size_t count) {
  start = std::min(start, part.count);
  return {advance(part.data, dtype, static_cast<int64_t>(start)),
          std::min(count, part.count - start)};
}
inline Span as_bytes(const Span& part, anynpu_dtype dtype) {
  return {part.data, part.count * size_of(dtype)};
}
inline Tensor as_tensor(const Span& part, anynpu_dtype dtype) {
  return contiguous_tensor(part.data, dtype, {static_cast<int64_t>(part.count)});
}

// Parts of the same lengths that lie back to back from `data` on.
std::vector<Span> back_to_back(std::span<const Span> parts, anynpu_dtype dtype, void* data);

// Copies each part to its counterpart on the context's stream, unless the two are the same.
void copy_parts(std::span<const Span> to, std::span<const Span> from, anynpu_dtype dtype,
                const Context& context, anynpu_copy_kind kind = ANYNPU_DEVICE_TO_DEVICE);

// A collective that owns its lists of parts, so that they can be changed.
struct CollectiveCopy {
  CollectiveCopy(const Collective& original, const Place& place);

  // Valid while the lists keep their lengths.
  [[nodiscard]] Collective collective() const;
  // The same window of every part.
  [[nodiscard]] CollectiveCopy piece(size_t start, size_t count) const;
  [[nodiscard]] CollectiveCopy in_bytes() const;

  Collective head;
  std::vector<Span> send;
  std::vector<Span> recv;
};

}  // namespace anynpu::group
