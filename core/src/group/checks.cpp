#include "group/checks.h"

#include <cstdint>
#include <string_view>

#include "anynpu/group.h"

namespace anynpu::group {
namespace {

template <typename Names>
void check_enum(int32_t value, const Names& names, std::string_view what) {
  if (value < 0 || static_cast<size_t>(value) >= names.size()) {
    fail(ANYNPU_INVALID_ARGUMENT, "unknown {} {}", what, value);
  }
}

void check_rank(int rank, const Place& place, std::string_view call, std::string_view what) {
  if (rank < 0 || rank >= place.size()) {
    fail(ANYNPU_INVALID_ARGUMENT, "{}: {} is {}; expected a rank from 0 to {}", call, what, rank,
         place.size() - 1);
  }
}

void check_parts(const Span* parts, size_t count, std::string_view call, std::string_view what) {
  for (size_t i = 0; i < count; ++i) {
    if (parts == nullptr || (parts[i].data == nullptr && parts[i].count != 0)) {
      fail(ANYNPU_INVALID_ARGUMENT, "{}: the {} is null", call, what);
    }
  }
}

// The input and output that stand for the same data on this rank; either may be null.
std::pair<const Span*, const Span*> own_parts(const Collective& c, const Place& place) {
  if (!reduces(c.kind)) {
    return {part_for(c, place.rank, place.rank), part_from(c, place.rank, place.rank)};
  }
  return {c.kind == ANYNPU_REDUCE_SCATTER ? &c.send[place.rank] : c.send,
          recv_part_count(c, place) != 0 ? c.recv : nullptr};
}

struct Range {
  uintptr_t begin = UINTPTR_MAX;
  uintptr_t end = 0;

  Range(std::span<const Span> parts, size_t element_size) {
    for (const Span& part : parts) {
      if (part.count == 0) continue;
      const auto address = reinterpret_cast<uintptr_t>(part.data);
      begin = std::min(begin, address);
      end = std::max(end, address + (part.count * element_size));
    }
  }
  [[nodiscard]] bool meets(const Range& other) const {
    return begin < other.end && other.begin < end;
  }
};

}  // namespace

void check_collective(const Collective& c, const Place& place) {
  check_enum(c.kind, kCollectiveNames, "collective");
  check_enum(c.dtype, kDtypes, "dtype");
  check_enum(c.reduce, kReduceOpNames, "reduce op");
  const std::string_view call = name_of(c.kind);
  check_rank(c.root, place, call, "the root");
  if (!has_root(c.kind) && c.root != 0) {
    fail(ANYNPU_INVALID_ARGUMENT, "{} has no root; got {}", call, c.root);
  }
  if (reduces(c.kind) && !is_reducible(c.dtype, c.reduce)) {
    fail(ANYNPU_INVALID_ARGUMENT, "{}: {} is not defined for {}", call, name_of(c.reduce),
         name_of(c.dtype));
  }
  check_parts(c.send, send_part_count(c, place), call, "input");
  check_parts(c.recv, recv_part_count(c, place), call, "output");
  const auto [input, output] = own_parts(c, place);
  if (input != nullptr && output != nullptr && input->count != output->count) {
    fail(ANYNPU_INVALID_ARGUMENT,
         "{}: this rank's input has {} elements but its output has {}; expected the same", call,
         input->count, output->count);
  }
}

void check_message(const Message& message, const Place& place) {
  const std::string_view call = message.is_send != 0 ? "send" : "recv";
  check_enum(message.dtype, kDtypes, "dtype");
  if (message.is_send != 0 || message.peer != ANYNPU_ANY_SOURCE) {
    check_rank(message.peer, place, call, "the peer");
  }
  if (message.tag < kLowestTag) {
    fail(ANYNPU_INVALID_ARGUMENT, "{}: the tag is {}; expected {} or more", call, message.tag,
         kLowestTag);
  }
  check_parts(&message.buffer, 1, call, "buffer");
}

bool overlaps_itself(const Collective& c, const Place& place) {
  const auto inputs = send_parts(c, place);
  const auto outputs = recv_parts(c, place);
  const size_t element_size = size_of(c.dtype);
  if (!Range(inputs, element_size).meets(Range(outputs, element_size))) return false;
  const auto [own_input, own_output] = own_parts(c, place);
  for (const Span& input : inputs) {
    for (const Span& output : outputs) {
      const bool in_place = !is_pairwise(c.kind) && &input == own_input && &output == own_output &&
                            input.data == output.data;
      if (!in_place && Range({&input, 1}, element_size).meets({{&output, 1}, element_size})) {
        return true;
      }
    }
  }
  return false;
}

}  // namespace anynpu::group
