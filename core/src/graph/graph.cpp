// Describing a graph and working out its shapes.
#include "anynpu/graph.h"

#include <algorithm>

#include "anynpu/dump.h"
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

Tensor matmul_result(const Graph::Node& node, Tensor a, Tensor b) {
  if (a.dims == 2 && node.transpose[0]) a = transposed(a);
  if (b.dims == 2 && node.transpose[1]) b = transposed(b);
  if (a.dims != 2 || b.dims != 2 || a.shape[1] != b.shape[0]) {
    refuse("matmul got {} and {}; expected [M, K] and [K, N]", describe(a), describe(b));
  }
  a.shape[1] = b.shape[1];
  return a;
}

Tensor result_of(const Graph::Node& node, std::span<const Tensor> values) {
  Tensor result = values[node.operands[0]];
  for (const Graph::Value operand : std::span(node.operands).subspan(1)) {
    const Tensor& other = values[operand];
    if (other.dtype != result.dtype ||
        (node.kind == ANYNPU_NODE_ELTWISE && !same_shape(result, other))) {
      refuse("a node got {} and {}; expected operands that match", describe(result),
             describe(other));
    }
    if (node.kind == ANYNPU_NODE_ADD) result = broadcast_result(result, other);
    if (node.kind == ANYNPU_NODE_MATMUL) result = matmul_result(node, result, other);
  }
  return contiguous_tensor(nullptr, result.dtype, shape_of(result));
}

}  // namespace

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
  return append({ANYNPU_NODE_ELTWISE, std::move(operands), reduce, std::move(coefficients)});
}

Graph::Value Graph::add(Value a, Value b) { return append({ANYNPU_NODE_ADD, {a, b}}); }

Graph::Value Graph::matmul(Value a, Value b, bool transpose_a, bool transpose_b) {
  return append(
      {.kind = ANYNPU_NODE_MATMUL, .operands = {a, b}, .transpose = {transpose_a, transpose_b}});
}

void Graph::output(Value value) {
  if (value < 0 || value >= std::ssize(nodes_) || nodes_[value].kind == ANYNPU_NODE_INPUT ||
      std::ranges::count(outputs_, value) > 0) {
    refuse("the output {} is not a computed value, or is an output already", value);
  }
  outputs_.push_back(value);
}

std::vector<Tensor> Graph::values_for(std::span<const Tensor> inputs) const {
  const auto expected = std::ranges::count(nodes_, ANYNPU_NODE_INPUT, &Node::kind);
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
    values.push_back(node.kind == ANYNPU_NODE_INPUT ? *next_input++ : result_of(node, values));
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
