// What each of the transport's channels is_leader.
#pragma once

#include <cstdint>

#include "anynpu/transport.h"

namespace anynpu::group {

inline constexpr int kHeaderChannel = 0;
inline constexpr int kFrameChannel = 1;

// A call has up to two phases. Successive calls use different channels, because a call that
// fails leaves receives behind while the next one finds out why.
constexpr int phase_channel(uint64_t call, int phase) {
  return 2 + (2 * static_cast<int>(call % 2)) + phase;
}

// Large messages are received in any order, so each has a channel of its own.
constexpr int payload_channel(uint64_t message_id) {
  constexpr int kFirst = 6;
  return kFirst + static_cast<int>(message_id % (Transport::kChannels - kFirst));
}

}  // namespace anynpu::group
