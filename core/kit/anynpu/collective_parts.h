// Which buffers a collective has on a rank, and between which ranks they flow. Header-only.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "anynpu/types.h"

namespace anynpu {

// A rank's place in its group.
struct Place {
  int rank = 0;
  std::vector<int> labels;  // the number by which errors name each rank

  [[nodiscard]] int size() const { return static_cast<int>(labels.size()); }
};

struct CollectivePattern {
  enum Flow : uint8_t { kNone, kFromRoot, kToRoot, kAmongAll };

  Flow flow;
  bool sends_each = false;     // a sender has a part for each rank, not one for all
  bool receives_each = false;  // a receiver has a part from each rank, not one result
};

// By anynpu_collective_kind.
inline constexpr auto kCollectivePatterns = std::to_array<CollectivePattern>({
    {CollectivePattern::kNone},                                     // barrier
    {CollectivePattern::kFromRoot},                                 // broadcast
    {CollectivePattern::kAmongAll},                                 // all_reduce
    {CollectivePattern::kToRoot},                                   // reduce
    {.flow = CollectivePattern::kAmongAll, .receives_each = true},  // all_gather
    {.flow = CollectivePattern::kAmongAll, .sends_each = true},     // reduce_scatter
    {.flow = CollectivePattern::kToRoot, .receives_each = true},    // gather
    {.flow = CollectivePattern::kFromRoot, .sends_each = true},     // scatter
    {.flow = CollectivePattern::kAmongAll,
     .sends_each = true,
     .receives_each = true},  // all_to_all
});

constexpr CollectivePattern pattern_of(anynpu_collective_kind kind) {
  return kCollectivePatterns.at(kind);
}
constexpr bool has_root(anynpu_collective_kind kind) {
  const auto flow = pattern_of(kind).flow;
  return flow == CollectivePattern::kFromRoot || flow == CollectivePattern::kToRoot;
}
// The kinds in which only a part's two ends know its length.
constexpr bool is_pairwise(anynpu_collective_kind kind) {
  return kind == ANYNPU_GATHER || kind == ANYNPU_SCATTER || kind == ANYNPU_ALL_TO_ALL;
}

constexpr bool flows_between(const Collective& c, int sender, int receiver) {
  const auto flow = pattern_of(c.kind).flow;
  if (flow == CollectivePattern::kFromRoot) return sender == c.root;
  if (flow == CollectivePattern::kToRoot) return receiver == c.root;
  return flow == CollectivePattern::kAmongAll;
}

// A broadcast has no send parts: its root sends what its recv part holds.
inline size_t send_part_count(const Collective& c, const Place& place) {
  if (c.kind == ANYNPU_BROADCAST || !flows_between(c, place.rank, c.root)) return 0;
  return pattern_of(c.kind).sends_each ? place.size() : 1;
}
inline size_t recv_part_count(const Collective& c, const Place& place) {
  if (!flows_between(c, c.root, place.rank)) return 0;
  return pattern_of(c.kind).receives_each ? place.size() : 1;
}
inline std::span<const Span> send_parts(const Collective& c, const Place& place) {
  return {c.send, send_part_count(c, place)};
}
inline std::span<const Span> recv_parts(const Collective& c, const Place& place) {
  return {c.recv, recv_part_count(c, place)};
}
// The parts whose lengths all ranks know; none for the pairwise kinds.
inline std::span<const Span> common_parts(const Collective& c, const Place& place) {
  if (is_pairwise(c.kind)) return {};
  return reduces(c.kind) ? send_parts(c, place) : recv_parts(c, place);
}

// What `rank` gives a peer, and where the peer's data goes on `rank`: in a reduction, into the
// result. Null where nothing passes, as opposed to an empty part.
inline const Span* part_for(const Collective& c, int rank, int peer) {
  if (!flows_between(c, rank, peer)) return nullptr;
  if (c.kind == ANYNPU_BROADCAST) return c.recv;
  return pattern_of(c.kind).sends_each ? &c.send[peer] : c.send;
}
inline const Span* part_from(const Collective& c, int rank, int peer) {
  if (!flows_between(c, peer, rank)) return nullptr;
  return pattern_of(c.kind).receives_each ? &c.recv[peer] : c.recv;
}

inline std::span<std::byte> bytes_of(const Span& part, anynpu_dtype dtype) {
  return {static_cast<std::byte*>(part.data), part.count * size_of(dtype)};
}
inline size_t total_count(std::span<const Span> parts) {
  size_t total = 0;
  for (const Span& part : parts) total += part.count;
  return total;
}
inline bool is_uneven(std::span<const Span> parts) {
  return std::ranges::any_of(parts, [&](const Span& part) { return part.count != parts[0].count; });
}

}  // namespace anynpu
