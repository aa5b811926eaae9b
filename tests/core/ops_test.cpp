// Routes and graphs on the fake plugin, whose memory the test may read.
#include "anynpu/ops.h"

#include <cmath>
#include <deque>
#include <random>

#include "anynpu/graph.h"
#include "tests/core/scratch.h"

namespace anynpu::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class Ops : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    configure(Scratch().write("plugins: {fake: {library: " FAKE_1_0 "}}"));
    host_plugin();
  }

  // Small integers, so that every order of summation is exact; row- or column-major.
  Tensor matrix(int64_t rows, int64_t columns, bool column_major = false) {
    auto& values = memory.emplace_back((rows * columns) + 1);
    for (float& value : values) value = static_cast<float>(random() % 9) - 4;
    return column_major
               ? transposed(contiguous_tensor(values.data(), ANYNPU_FLOAT32, {columns, rows}))
               : contiguous_tensor(values.data(), ANYNPU_FLOAT32, {rows, columns});
  }
  Tensor any_matrix(int64_t rows, int64_t columns) {
    return matrix(rows, columns, random() % 2 == 0);
  }
  Tensor vector(int64_t length) {
    return contiguous_tensor(matrix(1, length).data, ANYNPU_FLOAT32, {length});
  }
  static float at(const Tensor& t, int64_t row, int64_t column) {
    const Tensor view = t.dims == 1 ? broadcast_to(t, std::array{row + 1, t.shape[0]}) : t;
    return static_cast<const float*>(t.data)[(row * view.strides[0]) + (column * view.strides[1])];
  }
  static float dot(const Tensor& x, const Tensor& w, int64_t row, int64_t column) {
    float sum = 0;
    for (int64_t k = 0; k < x.shape[1]; ++k) sum += at(x, row, k) * at(w, k, column);
    return sum;
  }
  template <typename Expected>
  static void expect_values(const Tensor& y, const Expected& expected) {
    for (int64_t i = 0; i < y.shape[0]; ++i) {
      for (int64_t j = 0; j < y.shape[1]; ++j) ASSERT_FLOAT_EQ(at(y, i, j), expected(i, j));
    }
  }
  int64_t extent() { return 1 + static_cast<int64_t>(random() % 7); }

  std::mt19937 random{7};
  std::deque<std::vector<float>> memory;
  const Context context{.plugin = &load_plugin("fake")};
};

TEST_F(Ops, ComposesWeightedSumsOfManyStridedInputs) {
  for (int trial = 0; trial < 50; ++trial) {
    const Tensor y = matrix(extent(), extent());
    std::vector<Tensor> inputs(2 + extent());
    std::vector<double> weights;
    for (Tensor& input : inputs) {
      input = any_matrix(y.shape[0], y.shape[1]);
      weights.push_back(static_cast<double>(extent() - 3));
    }
    EXPECT_EQ(run(make_op(ANYNPU_OP_ELTWISE, inputs, {&y, 1}, ANYNPU_SUM, weights), context),
              Route::kComposed);
    expect_values(y, [&](int64_t i, int64_t j) {
      double sum = 0;
      for (size_t n = 0; n < inputs.size(); ++n) sum += weights[n] * at(inputs[n], i, j);
      return static_cast<float>(sum);
    });
  }
}

TEST_F(Ops, AComposedHalfSumRoundsOnce) {
  // 256 + 1 + 1: in bfloat16 steps each 1 would be lost.
  std::array<uint16_t, 4> bits{0x4380, 0x3F80, 0x3F80, 0};
  std::vector<Tensor> tensors;
  tensors.reserve(bits.size());
  for (uint16_t& value : bits) tensors.push_back(contiguous_tensor(&value, ANYNPU_BFLOAT16, {1}));
  EXPECT_EQ(eltwise(std::span(tensors).first(3), tensors[3], ANYNPU_SUM, {}, context),
            Route::kComposed);
  EXPECT_EQ(bits[3], 0x4381);
}

TEST_F(Ops, WhatTheDeviceCannotDoGoesThroughTheHost) {
  const std::array inputs{matrix(3, 5, true), slice(matrix(3, 9), 1, 2, 5)};
  const Tensor y = matrix(3, 5);
  reset_stats();
  run(make_op(ANYNPU_OP_ELTWISE, inputs, {&y, 1}, ANYNPU_MIN), context);
  expect_values(
      y, [&](int64_t i, int64_t j) { return std::min(at(inputs[0], i, j), at(inputs[1], i, j)); });
  EXPECT_THAT(stats().at("eltwise"), ElementsAre(0, 0, 1));
}

TEST_F(Ops, ComposesScaledMatmulsWithBias) {
  for (int trial = 0; trial < 50; ++trial) {
    const Tensor y = matrix(extent(), extent());
    const int64_t k = extent() - 1;
    const std::array inputs{any_matrix(y.shape[0], k), any_matrix(k, y.shape[1]),
                            vector(y.shape[1])};
    EXPECT_EQ(
        run(make_op(ANYNPU_OP_MATMUL, inputs, {&y, 1}, ANYNPU_SUM, std::array{2.0, -3.0}), context),
        Route::kComposed);
    expect_values(y, [&](int64_t i, int64_t j) {
      return (2 * dot(inputs[0], inputs[1], i, j)) - (3 * at(inputs[2], i, j));
    });
  }
}

TEST_F(Ops, FillsAStridedViewAndNothingElse) {
  const Tensor whole = matrix(4, 6);
  const std::vector before = memory.back();
  const Tensor part = slice(whole, 1, 1, 2);
  const float value = 0.3F;
  Op op = make_op(ANYNPU_OP_FILL, {}, {&part, 1});
  op.value = &value;
  EXPECT_EQ(run(op, context), Route::kComposed);
  expect_values(
      whole, [&](int64_t i, int64_t j) { return j == 1 || j == 2 ? value : before[(i * 6) + j]; });
}

TEST_F(Ops, ErrorsNameTheArgument) {
  const auto error = [&](std::vector<Tensor> inputs, Tensor y) {
    return error_of([&] { run(make_op(ANYNPU_OP_MATMUL, inputs, {&y, 1}), context); });
  };
  EXPECT_THAT(error({matrix(2, 3), matrix(4, 5)}, matrix(2, 5)),
              HasSubstr("weight is float32[4, 5]; expected the shape [3, 5]"));
  EXPECT_THAT(error({matrix(2, 3), matrix(3, 5), vector(4)}, matrix(2, 5)),
              HasSubstr("bias is float32[4]; expected the shape [5]"));
  EXPECT_THAT(error({matrix(2, 3), matrix(3, 5)}, matrix(2, 5, true)), HasSubstr("contiguous"));
  EXPECT_THAT(error({matrix(2, 3)}, matrix(2, 5)), HasSubstr("got 1 inputs"));
}

TEST_F(Ops, AnEmptyFirstOutputDoesNotSkipTheOthers) {
  const std::array inputs{matrix(0, 3), matrix(0, 3), matrix(0, 1), vector(3)};
  const std::array outputs{matrix(0, 3), vector(3)};
  std::ranges::fill(std::span(static_cast<float*>(outputs[1].data), 3), NAN);
  EXPECT_EQ(run(make_op(ANYNPU_OP_RMS_NORM_BACKWARD, inputs, outputs), context), Route::kComposed);
  for (int64_t j = 0; j < 3; ++j) EXPECT_EQ(at(outputs[1], 0, j), 0);
}

TEST_F(Ops, AnyOpIsAGraphNode) {
  Graph graph;
  const auto x = graph.input();
  const auto weight = graph.input();
  const auto norm =
      graph.append({.op = ANYNPU_OP_RMS_NORM, .operands = {x, weight}, .scalars = {1}});
  graph.output(graph.add(norm, x));
  const std::array inputs{matrix(3, 5), vector(5)};
  const Tensor y = matrix(3, 5);
  graph.run(inputs, {&y, 1}, context);
  expect_values(y, [&](int64_t i, int64_t j) {
    const double rms = std::sqrt((dot(inputs[0], transposed(inputs[0]), i, i) / 5.0) + 1);
    return static_cast<float>(at(inputs[0], i, j) / rms * at(inputs[1], 0, j)) +
           at(inputs[0], i, j);
  });
}

TEST_F(Ops, OneGraphRunsOnManyShapes) {
  Graph graph;
  const auto x = graph.input();
  const auto w = graph.input();
  const auto bias = graph.input();
  const auto other = graph.input();
  const auto linear = graph.add(graph.matmul(x, w, false, true), bias);
  const auto sum = graph.eltwise({linear, other, linear}, ANYNPU_SUM, {1, 2, 0.5});
  graph.output(graph.eltwise({sum, other}, ANYNPU_MAX));
  graph.output(linear);

  for (int trial = 0; trial < 20; ++trial) {
    const auto [m, k, n] = std::array{extent(), extent(), extent()};
    const std::array inputs{any_matrix(m, k), any_matrix(n, k), vector(n), any_matrix(m, n)};
    const std::array outputs{matrix(m, n), matrix(m, n)};
    EXPECT_THAT(shape_of(graph.outputs_for(inputs)[0]), ElementsAre(m, n));
    EXPECT_EQ(graph.run(inputs, outputs, context), Route::kComposed);
    const auto expected = [&](int64_t i, int64_t j) {
      return dot(inputs[0], transposed(inputs[1]), i, j) + at(inputs[2], i, j);
    };
    expect_values(outputs[1], expected);
    expect_values(outputs[0], [&](int64_t i, int64_t j) {
      return std::max((1.5F * expected(i, j)) + (2 * at(inputs[3], i, j)), at(inputs[3], i, j));
    });
  }
  const std::array wrong{matrix(2, 3), matrix(4, 5), vector(4), matrix(2, 4)};
  EXPECT_THAT(error_of([&] { return graph.outputs_for(wrong); }),
              HasSubstr("expected the shape [3, 4]"));
  EXPECT_THAT(error_of([&] { graph.add(0, 99); }), HasSubstr("99 is not an earlier value"));
}

}  // namespace
}  // namespace anynpu::test
