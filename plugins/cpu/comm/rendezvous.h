// How ranks find each other. The first rank hands the segment to the others over an abstract Unix
// socket, so ranks can share one if they have the same kernel, network namespace and user.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "anynpu/plugin.h"
#include "plugins/cpu/comm/peers.h"

namespace anynpu::cpu {

// Fills `island` with the lowest rank that each rank can reach and shares its `host_id` with.
void find_islands(const anynpu_comm_config& config, std::span<int32_t> island);

// Returns once this rank is attached; others may still be on their way.
std::shared_ptr<Peers> attach(const anynpu_comm_config& config);

}  // namespace anynpu::cpu
