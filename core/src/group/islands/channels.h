// What each of the transport's channels carries.
#pragma once

#include <cstdint>

#include "anynpu/transport.h"

namespace anynpu::group {

inline constexpr int kMeetingChannel = 0;
inline constexpr int kFrameChannel = 1;

// A call has up to two phases. Calls take turns, because one that fails leaves receives behind
// while the next finds out why.
constexpr int phase_channel(uint64_t call, int phase) {
  return 2 + (2 * static_cast<int>(call % 2)) + phase;
}

// Large messages are received in any order, so each has a channel of its own.
constexpr int payload_channel(uint64_t frame) {
  constexpr int kFirst = 6;
  return kFirst + static_cast<int>(frame % (Transport::kChannels - kFirst));
}

}  // namespace anynpu::group
