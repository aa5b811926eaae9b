// Graphs. Their values are small integers, so every dtype gives exact results.
#include "target.h"

namespace anynpu::conformance {
namespace {

// Works out each node's values as the graph is described.
class GraphCase {
 public:
  GraphCase(Target& target, anynpu_dtype dtype)
      : target_(target), arena_(target.fresh_arena()), dtype_(dtype) {}

  int32_t input(const Shape& shape) {
    const Tensor tensor = inputs_.emplace_back(arena_.tensor(dtype_, shape));
    Values values = small_values(ANYNPU_INT8, ANYNPU_SUM, element_count(tensor), 0, nodes_.size());
    arena_.write(tensor, values);
    return append({}, shape, std::move(values));
  }

  int32_t eltwise(const std::vector<int32_t>& operands, anynpu_reduce_op op,
                  const std::vector<double>& coefficients = {}) {
    std::vector<Values> terms;
    terms.reserve(operands.size());
    for (const int32_t operand : operands) terms.push_back(values_[operand]);
    return append({ANYNPU_OP_ELTWISE, operands, op, coefficients}, shapes_[operands[0]],
                  fold(terms, dtype_, op, coefficients));
  }

  // `row` repeats for each row of `matrix`.
  int32_t add(int32_t row, int32_t matrix) {
    Values sum = values_[matrix];
    for (size_t i = 0; i < sum.size(); ++i) sum[i] += values_[row][i % values_[row].size()];
    return append({.op = ANYNPU_OP_ELTWISE, .operands = {row, matrix}, .broadcasts = true},
                  shapes_[matrix], sum);
  }

  int32_t matmul(int32_t a, bool transpose_a, int32_t b, bool transpose_b) {
    const auto read = [&](int32_t node, bool transpose) {
      Values values = values_[node];
      const auto [rows, columns] = std::pair(shapes_[node][0], shapes_[node][1]);
      for (int64_t i = 0; transpose && i < rows * columns; ++i) {
        values[i] = values_[node][(i % rows * columns) + (i / rows)];
      }
      return values;
    };
    const int64_t m = shapes_[a][transpose_a ? 1 : 0];
    const int64_t k = shapes_[a][transpose_a ? 0 : 1];
    const int64_t n = shapes_[b][transpose_b ? 0 : 1];
    return append(
        {.op = ANYNPU_OP_MATMUL, .operands = {a, b}, .transpose = {transpose_a, transpose_b}},
        {m, n}, product(read(a, transpose_a), read(b, transpose_b), m, k, n, dtype_).values);
  }

  // Runs the graph twice, into different buffers.
  void check(const std::vector<int32_t>& results) {
    std::array<std::vector<Tensor>, 2> outputs;
    for (auto& tensors : outputs) {
      for (const int32_t result : results) {
        arena_.expect(tensors.emplace_back(arena_.tensor(dtype_, shapes_[result])),
                      {values_[result]});
      }
    }
    arena_.run([&] { target_.run({nodes_, shapes_, results}, inputs_, outputs); });
  }

 private:
  int32_t append(Graph::Node node, Shape shape, Values values) {
    nodes_.push_back(std::move(node));
    shapes_.push_back(std::move(shape));
    values_.push_back(std::move(values));
    return static_cast<int32_t>(nodes_.size()) - 1;
  }

  Target& target_;
  Arena& arena_;
  anynpu_dtype dtype_;
  std::vector<Tensor> inputs_;
  std::vector<Graph::Node> nodes_;
  std::vector<Shape> shapes_;
  std::vector<Values> values_;
};

}  // namespace

void check_graphs(Section& section, Target& target) {
  for (const anynpu_dtype dtype : {ANYNPU_FLOAT16, ANYNPU_BFLOAT16, ANYNPU_FLOAT32}) {
    const auto check = [&](const std::string& what, const std::function<void(GraphCase&)>& body) {
      section.check(std::format("graph {}, {}", name_of(dtype), what), [&] {
        GraphCase graph(target, dtype);
        body(graph);
      });
    };
    check("eltwise with three outputs", [](GraphCase& graph) {
      const std::vector all{graph.input({3, 11}), graph.input({3, 11}), graph.input({3, 11})};
      const int32_t sum = graph.eltwise(all, ANYNPU_SUM, {2, -1, 0.5});
      graph.check(
          {graph.eltwise({sum, all[0]}, ANYNPU_MAX), sum, graph.eltwise(all, ANYNPU_PRODUCT)});
    });
    check("a sum of 40 operands", [](GraphCase& graph) {
      const int32_t a = graph.input({17});
      std::vector operands(40, graph.input({17}));
      operands[35] = a;
      graph.check({graph.eltwise(operands, ANYNPU_SUM)});
    });
    for (const int form : {0, 1, 2, 3}) {
      const bool left = form % 2 != 0;
      const bool right = form / 2 != 0;
      check(std::format("matmul and add, transposes {} and {}", left, right),
            [&](GraphCase& graph) {
              const int32_t a = graph.input(left ? Shape{13, 5} : Shape{5, 13});
              const int32_t b = graph.input(right ? Shape{7, 13} : Shape{13, 7});
              const int32_t bias = graph.input({7});
              graph.check({graph.add(bias, graph.matmul(a, left, b, right))});
            });
    }
  }
  section.check("graph float32 keeps its precision", [&] {
    GraphCase graph(target, ANYNPU_FLOAT32);
    const int32_t a = graph.input({4, 9});
    const int32_t b = graph.input({4, 9});
    const int32_t fine = graph.eltwise({a, b}, ANYNPU_SUM, {1, 0x1p-15});
    graph.check({graph.matmul(fine, false, a, true)});
  });
}

}  // namespace anynpu::conformance
