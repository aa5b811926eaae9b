#pragma once

#include "anynpu/plugin.h"

namespace anynpu::cpu {

// Collectives and messages between the ranks of one host, through shared memory.
const anynpu_comm_table& comm_table();

}  // namespace anynpu::cpu
