// The packets that one rank sends to another, through a ring of shared memory. A packet is a
// MessageHeader and its payload.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>

#include "anynpu/message_matcher.h"
#include "plugins/cpu/comm/segment.h"

namespace anynpu::cpu {

// One end of a ring: a rank either writes to it or reads from it.
class Ring {
 public:
  Ring(const SharedSegment& segment, int from, int to)
      : counters_(segment.ring(from, to)),
        data_(reinterpret_cast<std::byte*>(&counters_ + 1)),
        capacity_(segment.ring_bytes()) {}

  [[nodiscard]] size_t largest_payload() const { return std::min(capacity_ / 4, kPieceBytes); }

  // False if there is no room.
  bool write(const MessageHeader& packet, const std::byte* payload) {
    const uint64_t end = position_ + length_of(packet);
    if (end > other_end_ + capacity_) other_end_ = counters_.consumed.load();
    if (end > other_end_ + capacity_) return false;
    std::memcpy(at(position_), &packet, sizeof(packet));
    for_payload(packet, [&](std::byte* ring, size_t offset, size_t bytes) {
      std::memcpy(ring, payload + offset, bytes);
    });
    counters_.written.store(position_ = end);
    return true;
  }

  std::optional<MessageHeader> peek() {
    if (position_ == other_end_) other_end_ = counters_.written.load();
    if (position_ == other_end_) return std::nullopt;
    MessageHeader packet;
    std::memcpy(&packet, at(position_), sizeof(packet));
    return packet;
  }
  void read_payload(const MessageHeader& packet, std::byte* to) {
    for_payload(packet, [&](const std::byte* ring, size_t offset, size_t bytes) {
      std::memcpy(to + offset, ring, bytes);
    });
  }
  // Returns whether the writer may be waiting for the room that this frees.
  bool consume(const MessageHeader& packet) {
    const uint64_t start = std::exchange(position_, position_ + length_of(packet));
    counters_.consumed.store(position_);
    other_end_ = counters_.written.load();
    return other_end_ - start > capacity_ / 2;
  }

 private:
  static constexpr size_t kPieceBytes = size_t{64} << 10;
  static constexpr size_t kHeaderBytes = 64;
  static_assert(sizeof(MessageHeader) <= kHeaderBytes);

  static uint64_t length_of(const MessageHeader& packet) {
    return kHeaderBytes + round_up(packet.payload_bytes(), kHeaderBytes);
  }
  [[nodiscard]] std::byte* at(uint64_t position) const {
    return data_ + (position & (capacity_ - 1));
  }
  // Visits the current packet's payload: in two runs if it wraps around.
  template <typename Visit>
  void for_payload(const MessageHeader& packet, const Visit& visit) const {
    std::byte* start = at(position_ + kHeaderBytes);
    const size_t first = std::min<size_t>(packet.payload_bytes(), data_ + capacity_ - start);
    if (first > 0) visit(start, 0, first);
    if (first < packet.payload_bytes()) visit(data_, first, packet.payload_bytes() - first);
  }

  RingCounters& counters_;
  std::byte* data_;
  size_t capacity_;
  uint64_t position_ = 0;
  uint64_t other_end_ = 0;  // as last seen
};

}  // namespace anynpu::cpu
