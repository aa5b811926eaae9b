// Argument checks. They throw before any peer is involved, so they leave the group whole.
#pragma once

#include <span>

#include "anynpu/types.h"
#include "group/parts.h"

namespace anynpu::group {

void check_collective(const Collective& collective, const Place& place);
void check_message(const Message& message, const Place& place);

// Whether inputs and outputs overlap other than in the in-place forms that plugin.h allows.
bool overlaps_itself(const Collective& collective, const Place& place);

}  // namespace anynpu::group
