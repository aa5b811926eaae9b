#include "group/parts.h"

namespace anynpu::group {

std::vector<Span> back_to_back(std::span<const Span> parts, anynpu_dtype dtype, void* data) {
  std::vector<Span> packed;
  packed.reserve(parts.size());
  for (const Span& part : parts) {
    packed.push_back({data, part.count});
    data = advance(data, dtype, static_cast<int64_t>(part.count));
  }
  return packed;
}

void copy_parts(std::span<const Span> to, std::span<const Span> from, anynpu_dtype dtype,
                const Context& context, anynpu_copy_kind kind) {
  for (size_t i = 0; i < to.size(); ++i) {
    if (to[i].count == 0 || to[i].data == from[i].data) continue;
    copy_bytes(context, to[i].data, from[i].data, to[i].count * size_of(dtype), kind);
  }
}

CollectiveCopy::CollectiveCopy(const Collective& original, const Place& place)
    : head(original),
      send(original.send, original.send + send_part_count(original, place)),
      recv(original.recv, original.recv + recv_part_count(original, place)) {}

Collective CollectiveCopy::collective() const {
  Collective c = head;
  c.send = send.empty() ? nullptr : send.data();
  c.recv = recv.empty() ? nullptr : recv.data();
  return c;
}

CollectiveCopy CollectiveCopy::piece(size_t start, size_t count) const {
  CollectiveCopy result = *this;
  for (Span& part : result.send) part = window(part, head.dtype, start, count);
  for (Span& part : result.recv) part = window(part, head.dtype, start, count);
  return result;
}

CollectiveCopy CollectiveCopy::in_bytes() const {
  CollectiveCopy result = *this;
  result.head.dtype = ANYNPU_UINT8;
  for (Span& part : result.send) part = as_bytes(part, head.dtype);
  for (Span& part : result.recv) part = as_bytes(part, head.dtype);
  return result;
}

}  // namespace anynpu::group
