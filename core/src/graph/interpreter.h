// Runs a graph op by op.
#pragma once

#include "anynpu/graph.h"

namespace anynpu {

// `values` has one entry per node, with data for inputs and outputs.
Route interpret(std::span<const Graph::Node> nodes, std::vector<Tensor> values,
                const Context& context);

}  // namespace anynpu
