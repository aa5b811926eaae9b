#pragma once

#include "anynpu/plugin.h"

namespace anynpu::cpu {

bool supports_collective(anynpu_collective_kind kind, anynpu_dtype dtype, anynpu_reduce_op reduce);

// Returns when this rank's buffers are done with. Every rank takes part before any returns.
void run_collective(anynpu_comm* comm, const anynpu_collective& collective,
                    const anynpu_call& call);

}  // namespace anynpu::cpu
