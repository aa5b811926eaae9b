// Runs the ops that need no peers; Group runs the others.
#pragma once

#include <vector>

#include "anynpu/runtime.h"
#include "anynpu/stats.h"
#include "anynpu/types.h"

namespace anynpu {

// Throws ANYNPU_INVALID_ARGUMENT, naming the argument, unless the op is as plugin.h describes it.
void check_op(const Op& op, int group_size = 1);

// The same check of the inputs, whose data may be null, and the outputs that they give: contiguous
// and with null data, unless updated in place. Where the caller may choose the first output's
// dtype, or as for a fill its shape, the op may bring that one.
std::vector<Tensor> infer_outputs(const Op& op, int group_size = 1);

// For an op on copies of its tensors: makes each output that is updated in place its input again.
void alias_updated_outputs(anynpu_op_kind kind, std::span<const Tensor> inputs,
                           std::span<Tensor> outputs);

// Checks, runs, counts and dumps the op: in the plugin if it can, else composed from what it
// can, else through the host. Only the host route waits for the stream.
Route run(const Op& op, const Context& context);

// The same for a step of something that is already checked and counted.
Route run_step(const Op& op, const Context& context);

// Whether the plugin itself takes the op, with a kernel that has given its known answers.
bool is_native(const Op& op, const Context& context);
// The same for an op that communicates and is about to run; see anynpu_ops_table's `reserve`.
bool reserve_native(const Op& op, const Context& context);
// The same for a caller that has a CPU kernel of its own to fall back on.
bool is_native_and_fast(const Op& op, const Context& context);

// Steps.
Route copy(const Tensor& from, const Tensor& to, const Context& context);
Route eltwise(std::span<const Tensor> inputs, const Tensor& output, anynpu_reduce_op reduce,
              std::span<const double> scalars, const Context& context);

}  // namespace anynpu
