#include "graph/interpreter.h"

#include <algorithm>
#include <optional>

#include "anynpu/ops.h"
#include "anynpu/workspace.h"

namespace anynpu {
namespace {

struct Step {
  anynpu_op_kind kind;
  const Graph::Node* node;
  std::vector<Graph::Value> operands;
  Graph::Value result;
};

// One step per node, except that an add joins the matmul just before it as its bias.
std::vector<Step> plan(std::span<const Graph::Node> nodes, std::span<const Tensor> values) {
  std::vector<int> readers(nodes.size());
  for (const Graph::Node& node : nodes) {
    for (const Graph::Value operand : node.operands) ++readers[operand];
  }
  std::vector<Step> steps;
  const auto joins_as_bias = [&](Graph::Value product, Graph::Value bias) {
    return !steps.empty() && steps.back().result == product &&
           nodes[product].kind == ANYNPU_NODE_MATMUL && readers[product] == 1 &&
           values[product].data == nullptr &&
           std::ranges::equal(shape_of(values[bias]), shape_of(values[product]).last(1));
  };
  for (Graph::Value i = 0; i < std::ssize(nodes); ++i) {
    const Graph::Node& node = nodes[i];
    if (node.kind == ANYNPU_NODE_INPUT) continue;
    if (node.kind == ANYNPU_NODE_ADD && joins_as_bias(node.operands[0], node.operands[1])) {
      steps.back().operands.push_back(node.operands[1]);
      steps.back().result = i;
      continue;
    }
    const auto kind = node.kind == ANYNPU_NODE_MATMUL ? ANYNPU_OP_MATMUL : ANYNPU_OP_ELTWISE;
    steps.push_back({kind, &node, node.operands, i});
  }
  return steps;
}

}  // namespace

Route interpret(std::span<const Graph::Node> nodes, std::vector<Tensor> values,
                const Context& context) {
  const std::vector<Step> steps = plan(nodes, values);
  std::vector<const Step*> last_reader(nodes.size());
  for (const Step& step : steps) {
    for (const Graph::Value operand : step.operands) last_reader[operand] = &step;
  }

  Route route = Route::kComposed;
  std::vector<std::optional<Workspace>> memory(nodes.size());
  for (const Step& step : steps) {
    Tensor& result = values[step.result];
    if (result.data == nullptr) {
      result.data = memory[step.result].emplace(context).allocate(extent_bytes(result));
    }
    std::vector<Tensor> inputs;
    for (const Graph::Value operand : step.operands) {
      const Tensor& value = values[operand];
      const bool flipped = inputs.size() < 2 && step.node->transpose[inputs.size()];
      inputs.push_back(step.kind == ANYNPU_OP_ELTWISE ? broadcast_to(value, shape_of(result))
                       : flipped                      ? transposed(value)
                                                      : value);
    }
    const Op op =
        make_op(step.kind, inputs, {&result, 1}, step.node->reduce, step.node->coefficients);
    route = std::max(route, run(op, context));
    for (const Graph::Value operand : step.operands) {
      if (last_reader[operand] == &step) memory[operand].reset();
    }
  }
  return route;
}

}  // namespace anynpu
