// A plugin may take an SDK's constants from another release than the user's. So no kernel is used
// before it has given the reference's answers to its op's samples, on the device itself.
#pragma once

#include "anynpu/runtime.h"
#include "anynpu/types.h"

namespace anynpu {

// Runs the samples, once for each device, on a stream and memory of their own. Throws if a
// required one is wrong. Any other variant of a kernel that is wrong or fails is left out alone.
void check_known_answers(const Plugin& plugin, int device);

// Checks the device first, if that has not happened yet.
bool is_left_out(const Op& op, const Context& context);

}  // namespace anynpu
