// Builds an op that a plugin lacks from those that it has.
#pragma once

#include "anynpu/runtime.h"
#include "anynpu/types.h"

namespace anynpu {

void launch_native(const Op& op, const Context& context);

// Queues the op if every step of it can stay on the device. Otherwise does nothing.
bool compose(const Op& op, const Context& context);

}  // namespace anynpu
