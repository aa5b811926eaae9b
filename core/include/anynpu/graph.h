// A small graph of tensor ops that is described once and run many times.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "anynpu/runtime.h"
#include "anynpu/stats.h"
#include "anynpu/types.h"

namespace anynpu {

// Shapes and the dtype (float32, float16 or bfloat16) come from each run's inputs. Describe the
// graph on one thread; after that, any thread may run it.
class Graph {
 public:
  using Value = int32_t;

  // An input of the graph, or an op of the op table. Its value is the op's first output.
  struct Node {
    std::optional<anynpu_op_kind> op;
    std::vector<Value> operands;
    anynpu_reduce_op reduce = ANYNPU_SUM;
    std::vector<double> scalars;
    bool transpose[2] = {false, false};  // views of the first two operands
    bool broadcasts = false;             // the two operands, against each other

    // The op's inputs, from the values of the earlier nodes.
    [[nodiscard]] std::vector<Tensor> inputs(std::span<const Tensor> values) const;
    // What a plugin's graph table gets. It refers to this node.
    [[nodiscard]] anynpu_node for_plugin(const Tensor& result) const;
  };

  Graph();
  Graph(Graph&&) noexcept;
  ~Graph();

  Value append(Node node);
  Value input();
  // SUM (weighted by `coefficients`, if any), PRODUCT or MAX of operands of one shape.
  Value eltwise(std::vector<Value> operands, anynpu_reduce_op reduce = ANYNPU_SUM,
                std::vector<double> coefficients = {});
  Value add(Value a, Value b);  // broadcasts
  Value matmul(Value a, Value b, bool transpose_a = false, bool transpose_b = false);
  void output(Value value);

  // The outputs' dtypes and shapes for these inputs, with null data.
  [[nodiscard]] std::vector<Tensor> outputs_for(std::span<const Tensor> inputs) const;

  // Queues the graph on the context's stream: on the plugin's graph engine, which builds it once
  // for each set of shapes, or else op by op. Outputs are contiguous and overlap no input.
  Route run(std::span<const Tensor> inputs, std::span<const Tensor> outputs,
            const Context& context) const;

 private:
  class Engine;

  [[nodiscard]] std::vector<Tensor> values_for(std::span<const Tensor> inputs) const;

  std::vector<Node> nodes_;
  std::vector<Value> outputs_;
  std::unique_ptr<Engine> engine_;
};

}  // namespace anynpu
