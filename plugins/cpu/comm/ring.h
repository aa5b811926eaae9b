// The packets that one rank sends to another, through a ring of shared memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>

#include "anynpu/types.h"
#include "plugins/cpu/comm/segment.h"

namespace anynpu::cpu {

struct Packet {
  enum class Kind : int32_t {
    kMessage,  // a short message, whole
    kOffer,    // a long message, which waits for its receive
    kAccept,   // the answer to an offer
    kData,     // the next piece of the oldest accepted offer
  };
  Kind kind;
  anynpu_dtype dtype;
  int64_t tag;
  uint64_t id;             // of the offer
  uint64_t message_bytes;  // of the whole message
  uint64_t payload_bytes;  // that follow this header
};

// One end of a ring: a rank either writes to it or reads from it.
class Ring {
 public:
  Ring(const Segment& segment, int from, int to)
      : counters_(segment.ring(from, to)),
        data_(reinterpret_cast<std::byte*>(&counters_ + 1)),
        capacity_(segment.ring_bytes()) {}

  [[nodiscard]] size_t largest_payload() const { return std::min(capacity_ / 4, kPieceBytes); }

  // False if there is no room.
  bool write(const Packet& packet, const std::byte* payload) {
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

  std::optional<Packet> peek() {
    if (position_ == other_end_) other_end_ = counters_.written.load();
    if (position_ == other_end_) return std::nullopt;
    Packet packet;
    std::memcpy(&packet, at(position_), sizeof(packet));
    return packet;
  }
  void read_payload(const Packet& packet, std::byte* to) {
    for_payload(packet, [&](const std::byte* ring, size_t offset, size_t bytes) {
      std::memcpy(to + offset, ring, bytes);
    });
  }
  // Returns whether the writer may be waiting for the room that this frees.
  bool consume(const Packet& packet) {
    const uint64_t start = std::exchange(position_, position_ + length_of(packet));
    counters_.consumed.store(position_);
    other_end_ = counters_.written.load();
    return other_end_ - start > capacity_ / 2;
  }

 private:
  static constexpr size_t kPieceBytes = size_t{64} << 10;
  static constexpr size_t kHeaderBytes = 64;
  static_assert(sizeof(Packet) <= kHeaderBytes);

  static uint64_t length_of(const Packet& packet) {
    return kHeaderBytes + round_up(packet.payload_bytes, kHeaderBytes);
  }
  [[nodiscard]] std::byte* at(uint64_t position) const {
    return data_ + (position & (capacity_ - 1));
  }
  // Visits the current packet's payload: in two runs if it wraps around.
  template <typename Visit>
  void for_payload(const Packet& packet, const Visit& visit) const {
    std::byte* start = at(position_ + kHeaderBytes);
    const size_t first = std::min<size_t>(packet.payload_bytes, data_ + capacity_ - start);
    if (first > 0) visit(start, 0, first);
    if (first < packet.payload_bytes) visit(data_, first, packet.payload_bytes - first);
  }

  RingCounters& counters_;
  std::byte* data_;
  size_t capacity_;
  uint64_t position_ = 0;
  uint64_t other_end_ = 0;  // as last seen
};

}  // namespace anynpu::cpu
