#include "graph/interpreter.h"

#include <algorithm>
#include <optional>

#include "anynpu/ops.h"
#include "ops/rules.h"

namespace anynpu {
namespace {

struct Step {
  Graph::Node node;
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
           nodes[product].op == ANYNPU_OP_MATMUL && nodes[product].operands.size() == 2 &&
           nodes[product].scalars.empty() && readers[product] == 1 &&
           values[product].data == nullptr &&
           std::ranges::equal(shape_of(values[bias]), shape_of(values[product]).last(1));
  };
  for (Graph::Value i = 0; i < std::ssize(nodes); ++i) {
    const Graph::Node& node = nodes[i];
    if (!node.op) continue;
    if (node.broadcasts && joins_as_bias(node.operands[0], node.operands[1])) {
      steps.back().node.operands.push_back(node.operands[1]);
      steps.back().result = i;
      continue;
    }
    steps.push_back({node, i});
  }
  return steps;
}

}  // namespace

Route interpret(std::span<const Graph::Node> nodes, std::vector<Tensor> values,
                const Context& context) {
  const std::vector<Step> steps = plan(nodes, values);
  std::vector<const Step*> last_reader(nodes.size());
  for (const Step& step : steps) {
    for (const Graph::Value operand : step.node.operands) last_reader[operand] = &step;
  }

  Route route = Route::kComposed;
  std::vector<std::optional<Workspace>> memory(nodes.size());
  for (const Step& step : steps) {
    Tensor& result = values[step.result];
    if (result.data == nullptr) {
      result.data = memory[step.result].emplace(context).allocate(extent_bytes(result));
    }
    const Graph::Node& node = step.node;
    const std::vector<Tensor> inputs = node.inputs(values);
    Op op = make_op(*node.op, inputs, {&result, 1}, node.reduce, node.scalars);
    // The graph has no use for further outputs, but the op writes them.
    Workspace unused(context);
    std::vector<Tensor> outputs;
    if (row_of(op.kind).outputs.size() > 1) {
      outputs = infer_outputs(op);
      outputs[0] = result;
      for (Tensor& t : std::span(outputs).subspan(1)) t = unused.tensor(t.dtype, shape_of(t));
      op = make_op(op.kind, inputs, outputs, node.reduce, node.scalars);
    }
    route = std::max(route, run(op, context));
    for (const Graph::Value operand : step.node.operands) {
      if (last_reader[operand] == &step) memory[operand].reset();
    }
  }
  return route;
}

}  // namespace anynpu
