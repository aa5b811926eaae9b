// The errors that name other ranks, worded alike by core and plugins. Header-only.
#pragma once

#include <ranges>
#include <span>
#include <string>
#include <string_view>

#include "anynpu/collective_parts.h"

namespace anynpu {

// As "rank 3" or "ranks 0, 2".
inline std::string name_ranks(std::span<const int> ranks, const Place& place) {
  const auto label_of = [&](int rank) { return place.labels.at(rank); };
  return std::format("rank{} {}", ranks.size() == 1 ? "" : "s",
                     join(ranks | std::views::transform(label_of)));
}
// Also takes ANYNPU_ANY_SOURCE.
inline std::string name_rank(int rank, const Place& place) {
  return rank == ANYNPU_ANY_SOURCE ? "any rank" : name_ranks({&rank, 1}, place);
}
inline std::string with_tag(int64_t tag) {
  return tag == 0 ? "" : std::format(" with tag {}", tag);
}

// Whether a failure is about the whole group, so that the peers raise it with the same status.
constexpr bool concerns_group(anynpu_status status) {
  return status == ANYNPU_TIMEOUT || status == ANYNPU_MISMATCH || status == ANYNPU_PEER_FAILED;
}

// Says why the rank with this label is not present.
inline Error departure_error(int label, anynpu_peer_state state, bool may_be_cut_off) {
  const char* how = state == ANYNPU_PEER_LEFT     ? "has left the group"
                    : state == ANYNPU_PEER_BROKEN ? "has failed"
                    : may_be_cut_off              ? "has exited, was killed or was cut off"
                                                  : "has exited or was killed";
  return {ANYNPU_PEER_FAILED, std::format("rank {} {}", label, how)};
}

inline Error timeout_error(int64_t waited_ms, std::string_view awaited, const Place& place) {
  return {ANYNPU_TIMEOUT, std::format("{} timed out after {} ms waiting for {}",
                                      name_rank(place.rank, place), waited_ms, awaited)};
}
inline Error message_timeout(const Message& message, int64_t waited_ms, const Place& place) {
  const std::string awaited =
      std::format("{} to {} a message{}", name_rank(message.peer, place),
                  message.is_send != 0 ? "receive" : "send", with_tag(message.tag));
  return timeout_error(waited_ms, awaited, place);
}

// Throws ANYNPU_MISMATCH unless what the receive's peer sent fits it, or with `must_fill`, fills
// it.
inline void check_fits(anynpu_dtype dtype, size_t bytes, const Message& receive, const Place& place,
                       bool must_fill = false) {
  const size_t room = receive.buffer.count * size_of(receive.dtype);
  if (dtype == receive.dtype && (must_fill ? bytes == room : bytes <= room)) return;
  fail(ANYNPU_MISMATCH, "the ranks disagree: {} sent {}[{}]{}; {} asked to receive {}[{}]{}",
       name_rank(receive.peer, place), name_of(dtype), bytes / size_of(dtype),
       with_tag(receive.tag), name_rank(place.rank, place), name_of(receive.dtype),
       receive.buffer.count, bytes > room ? ", which is too small" : "");
}

}  // namespace anynpu
