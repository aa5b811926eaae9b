// One collective between islands.
#pragma once

#include "group/islands/meeting.h"
#include "group/islands/phases.h"

namespace anynpu::group {

// `engine` is the one that runs the call; it is used to explain a mismatch.
void cross(const Collective& collective, Engine& engine, Meeting& meeting, const Voyage& voyage);

}  // namespace anynpu::group
