// Describing a graph and working out its shapes.
#include "anynpu/graph.h"

#include <algorithm>

#include "anynpu/dump.h"
#include "anynpu/ops.h"
#include "graph/engine.h"
#include "graph/interpreter.h"

namespace anynpu {
namespace {

template <typename... Args>
[[noreturn]] void refuse(std::format_string<Args...> text, Args&&... args) {
  fail(ANYNPU_INVALID_ARGUMENT, "graph: {}", std::format(text, std::forward<Args>(args)...));
}

bool same_shape(const Tensor& a, const Tensor& b) {
  return std::ranges::equal(shape_of(a), shape_of(b));
}

Tensor broadcast_result(Tensor a, Tensor b) {
  if (a.dims < b.dims) std::swap(a, b);
  Tensor result = a;
  for (int d = 0; d < b.dims; ++d) {
    int64_t& extent = result.shape[a.dims - b.dims + d];
    if (extent == 1) extent = b.shape[d];
    if (b.shape[d] != 1 && b.shape[d] != extent) {
      refuse("add got {} and {}; expected shapes that broadcast", describe(a), describe(b));
    }
  }
  return result;
}

Tensor result_of(const Graph::Node& node, std::span<const Tensor> values) {
  return infer_outputs(make_op(*node.op, node.inputs(values), {}, node.reduce, node.scalars))[0];
}

}  // namespace

std::vector<Tensor> Graph::Node::inputs(std::span<const Tensor> values) const {
  std::vector<Tensor> views(operands.size());
  for (size_t i = 0; i < views.size(); ++i) {
    const Tensor& value = values[operands[i]];
    views[i] = i < 2 && transpose[i] && value.dims >= 2 ? transposed(value) : value;
    if (op == ANYNPU_OP_MATMUL && i < 2 && value.dims != 2) {
      refuse("matmul got {}; expected [M, K] and [K, N]", describe(value));
    }
  }
  if (!broadcasts) return views;
  const Tensor whole = broadcast_result(views.at(0), views.at(1));
  for (Tensor& view : views) view = broadcast_to(view, shape_of(whole));
  return views;
}

anynpu_node Graph::Node::for_plugin(const Tensor& result) const {
  const auto kind = !op                       ? ANYNPU_NODE_INPUT
                    : broadcasts              ? ANYNPU_NODE_ADD
                    : op == ANYNPU_OP_ELTWISE ? ANYNPU_NODE_ELTWISE
                    : op == ANYNPU_OP_MATMUL && operands.size() == 2 && scalars.empty()
                        ? ANYNPU_NODE_MATMUL
                        : static_cast<anynpu_node_kind>(int32_t{ANYNPU_NODE_OP} + *op);
  return {.kind = kind,
          .reduce = reduce,
          .transpose = {transpose[0], transpose[1]},
          .operands = operands.data(),
          .operand_count = operands.size(),
          .coefficients = scalars.empty() ? nullptr : scalars.data(),
          .result = contiguous_tensor(nullptr, result.dtype, shape_of(result))};
}

Graph::Graph() : engine_(std::make_unique<Engine>()) {}
Graph::Graph(Graph&&) noexcept = default;
Graph::~Graph() = default;

Graph::Value Graph::append(Node node) {
  const auto next = static_cast<Value>(nodes_.size());
  for (const Value operand : node.operands) {
    if (operand < 0 || operand >= next) refuse("the operand {} is not an earlier value", operand);
  }
  nodes_.push_back(std::move(node));
  return next;
}

Graph::Value Graph::input() { return append({}); }

Graph::Value Graph::eltwise(std::vector<Value> operands, anynpu_reduce_op reduce,
                            std::vector<double> coefficients) {
  if (operands.empty()) refuse("eltwise got no operands; expected at least one");
  if (reduce != ANYNPU_SUM && reduce != ANYNPU_PRODUCT && reduce != ANYNPU_MAX) {
    refuse("eltwise expected SUM, PRODUCT or MAX");
  }
  if (!coefficients.empty() && (reduce != ANYNPU_SUM || coefficients.size() != operands.size())) {
    refuse("eltwise got {} coefficients; expected none, or one per operand of a SUM",
           coefficients.size());
  }
  return append({ANYNPU_OP_ELTWISE, std::move(operands), reduce, std::move(coefficients)});
}

Graph::Value Graph::add(Value a, Value b) {
  return append({.op = ANYNPU_OP_ELTWISE, .operands = {a, b}, .broadcasts = true});
}

Graph::Value Graph::matmul(Value a, Value b, bool transpose_a, bool transpose_b) {
  return append(
      {.op = ANYNPU_OP_MATMUL, .operands = {a, b}, .transpose = {transpose_a, transpose_b}});
}

void Graph::output(Value value) {
  if (value < 0 || value >= std::ssize(nodes_) || !nodes_[value].op ||
      std::ranges::count(outputs_, value) > 0) {
    refuse("the output {} is not a computed value, or is an output already", value);
  }
  outputs_.push_back(value);
}

std::vector<Tensor> Graph::values_for(std::span<const Tensor> inputs) const {
  const auto expected = std::ranges::count_if(nodes_, [](const Node& node) { return !node.op; });
  if (std::ssize(inputs) != expected) refuse("got {} inputs; expected {}", inputs.size(), expected);
  if (outputs_.empty()) refuse("there is no output");
  for (const Tensor& input : inputs) {
    if (input.dtype != ANYNPU_FLOAT32 && !is_half(input.dtype)) {
      refuse("an input is {}; expected float32, float16 or bfloat16", describe(input));
    }
    if (input.data == nullptr && element_count(input) > 0) refuse("an input has no data");
  }
  std::vector<Tensor> values;
  values.reserve(nodes_.size());
  for (auto next_input = inputs.begin(); const Node& node : nodes_) {
    values.push_back(node.op ? result_of(node, values) : *next_input++);
  }
  return values;
}

std::vector<Tensor> Graph::outputs_for(std::span<const Tensor> inputs) const {
  const std::vector<Tensor> values = values_for(inputs);
  std::vector<Tensor> outputs(outputs_.size());
  std::ranges::transform(outputs_, outputs.begin(), [&](Value output) { return values[output]; });
  return outputs;
}

Route Graph::run(std::span<const Tensor> inputs, std::span<const Tensor> outputs,
                 const Context& context) const {
  std::vector<Tensor> values = values_for(inputs);
  if (outputs.size() != outputs_.size()) {
    refuse("got {} outputs; expected {}", outputs.size(), outputs_.size());
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Tensor& given = outputs[i];
    Tensor& value = values[outputs_[i]];
    if (given.dtype != value.dtype || !same_shape(given, value) || !is_contiguous(given) ||
        (given.data == nullptr && element_count(given) > 0)) {
      refuse("output {} is {}; expected a contiguous {}", i, describe(given), describe(value));
    }
    value.data = given.data;
  }
  // A dump needs every op's inputs and outputs, which an engine keeps to itself.
  const bool native = !is_dumping() && engine_->run(*this, values, context);
  const Route route = native ? Route::kNative : interpret(nodes_, std::move(values), context);
  static Counter& calls = counter("graph");
  calls.add(route);
  return route;
}

}  // namespace anynpu
