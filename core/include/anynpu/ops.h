// Runs the ops that need no peers; Group runs the others.
#pragma once

#include "anynpu/runtime.h"
#include "anynpu/stats.h"
#include "anynpu/types.h"

namespace anynpu {

// Throws ANYNPU_INVALID_ARGUMENT, naming the argument, unless the op is as plugin.h describes it.
void check_op(const Op& op, int group_size = 1);

// Checks, runs, counts and dumps the op: in the plugin if it can, else composed from what it
// can, else through the host. Only the host route waits for the stream.
Route run(const Op& op, const Context& context);

// The same for a step of something that is already checked and counted.
Route run_step(const Op& op, const Context& context);

// Whether the plugin itself takes the op.
bool is_native(const Op& op, const Context& context);

// Steps.
Route copy(const Tensor& from, const Tensor& to, const Context& context);
Route eltwise(std::span<const Tensor> inputs, const Tensor& output, anynpu_reduce_op reduce,
              std::span<const double> scalars, const Context& context);

}  // namespace anynpu
