// One collective between islands.
#pragma once

#include "group/islands/header_exchange.h"
#include "group/islands/phases.h"

namespace anynpu::group {

// `engine` is the one that runs the call; it is used to explain a mismatch.
void run_between_islands(const Collective& collective, Engine& engine, HeaderExchange& headers,
                         const IslandCall& island_call);

}  // namespace anynpu::group
