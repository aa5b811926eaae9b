// The tags of what a device group sends over its host engine for users' messages. A message's
// header has the user's own tag.
#pragma once

#include <cstdint>

#include "anynpu/group.h"

namespace anynpu::group {

inline constexpr int32_t kSetupTag = kLowestTag - 1;  // for making a pair's communicator
inline constexpr int32_t kOrderTag = kLowestTag - 2;  // what a pair transfers next

// These two take the number that the sender gave the message.
constexpr int32_t payload_tag(uint64_t number) {
  return INT32_MIN + static_cast<int32_t>(number % (1U << 28U));
}
constexpr int32_t acceptance_tag(uint64_t number) { return payload_tag(number) + (1 << 28); }

}  // namespace anynpu::group
