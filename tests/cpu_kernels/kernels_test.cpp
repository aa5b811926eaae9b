// The cpu plugin's elementwise and MX kernels on every SIMD target, against scalar references.
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <cmath>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>

#include "anynpu/ops.h"

namespace anynpu::test {
namespace {

class Kernels : public testing::Test {
 protected:
  template <typename Body>
  void repeat_on_each_target(int times, const Body& body) {
    for (int64_t targets = hwy::SupportedTargets(); targets != 0; targets &= targets - 1) {
      if ((targets & -targets) > HWY_STATIC_TARGET) break;
      hwy::SetSupportedTargetsForTest(targets);
      for (int i = 0; i < times && !HasFailure(); ++i) {
        SCOPED_TRACE(std::format("{}, case {}", hwy::TargetName(targets & -targets), i));
        memory.clear();
        body();
      }
    }
    hwy::SetSupportedTargetsForTest(0);
  }

  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random() % (high - low + 1));
  }
  template <typename T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[random() % choices.size()];
  }
  void launch(const Op& op) {
    run_step(op, {.plugin = &host_plugin(), .threads = static_cast<int>(between(1, 3))});
  }

  // Gives the tensor random bytes, and not one more than it needs.
  Tensor allocate(Tensor t) {
    auto& bytes = memory.emplace_back(extent_bytes(t));
    for (uint8_t& byte : bytes) byte = random();
    t.data = bytes.data();
    return t;
  }
  Tensor matrix(anynpu_dtype dtype, int64_t rows, int64_t cols) {
    return allocate(contiguous_tensor(nullptr, dtype, {rows, cols}));
  }

  std::vector<int64_t> any_shape() {
    std::vector<int64_t> shape(one_of({0, 1, 2, 2, 2, 3, 3, 4, 8}));
    int64_t room = one_of({300, 5'000, 5'000, 70'000});
    for (int64_t& extent : shape) {
      extent = between(1, std::min(room, one_of<int64_t>({3, 20, 150, 150, 70'000})));
      room /= extent;
    }
    return shape;
  }

  // Dims in any order, perhaps with gaps.
  Tensor strided(anynpu_dtype dtype, const std::vector<int64_t>& shape, bool may_broadcast) {
    Tensor t = contiguous_tensor(nullptr, dtype, shape);
    std::vector<int> order(t.dims);
    std::iota(order.rbegin(), order.rend(), 0);
    if (between(0, 1) == 0) std::ranges::shuffle(order, random);
    int64_t stride = one_of({1, 1, 1, 1, 1, 2});
    for (const int d : order) {
      t.strides[d] = may_broadcast && between(0, 7) == 0 ? 0 : stride;
      if (t.strides[d] != 0) stride = (stride * shape[d]) + one_of({0, 0, 0, 1});
    }
    return allocate(t);
  }

  template <typename T = uint8_t>
  static T* at(const Tensor& t, int64_t index) {
    int64_t offset = 0;
    for (int d = t.dims - 1; d >= 0; index /= t.shape[d--]) {
      offset += index % t.shape[d] * t.strides[d];
    }
    return static_cast<T*>(advance(t.data, t.dtype, offset));
  }

  // Checks the gaps of the output too. write(index, to) stores the right element.
  template <typename Write>
  void expect_output(const Op& op, const Write& write) {
    const Tensor& y = op.outputs[0];
    std::vector<uint8_t> bytes(at(y, 0), at(y, 0) + extent_bytes(y));
    Tensor expected = y;
    expected.data = bytes.data();
    for (int64_t i = 0; i < element_count(y); ++i) write(i, at(expected, i));
    launch(op);
    EXPECT_EQ(std::memcmp(y.data, bytes.data(), bytes.size()), 0) << describe(y);
  }

  std::mt19937_64 random{1};
  std::deque<std::vector<uint8_t>> memory;
};

constexpr std::initializer_list<anynpu_dtype> kEachSize{
    ANYNPU_FLOAT4_E2M1_X2, ANYNPU_BFLOAT16, ANYNPU_FLOAT32, ANYNPU_INT64, ANYNPU_COMPLEX128};

TEST_F(Kernels, CopyAndFillMoveBitsBetweenAnyLayouts) {
  repeat_on_each_target(80, [&] {
    const auto shape = any_shape();
    const anynpu_dtype dtype = one_of(kEachSize);
    const Tensor from = strided(dtype, shape, true);
    const Tensor to = strided(dtype, shape, false);
    expect_output(make_op(ANYNPU_OP_COPY, {&from, 1}, {&to, 1}),
                  [&](int64_t i, void* y) { std::memcpy(y, at(from, i), size_of(dtype)); });
    Op fill = make_op(ANYNPU_OP_FILL, {}, {&to, 1});
    fill.value = from.data;
    expect_output(fill, [&](int64_t, void* y) { std::memcpy(y, from.data, size_of(dtype)); });
  });
}

TEST_F(Kernels, CopyConvertsBetweenAnyLayouts) {
  repeat_on_each_target(40, [&] {
    const auto shape = any_shape();
    const Tensor from = strided(ANYNPU_INT16, shape, true);
    const Tensor to = strided(ANYNPU_FLOAT64, shape, false);
    expect_output(make_op(ANYNPU_OP_COPY, {&from, 1}, {&to, 1}),
                  [&](int64_t i, void* y) { *static_cast<double*>(y) = *at<int16_t>(from, i); });
  });
}

TEST_F(Kernels, EltwiseFoldsAnyLayoutsAlsoInPlace) {
  repeat_on_each_target(40, [&] {
    const auto shape = any_shape();
    const Tensor y = strided(ANYNPU_UINT32, shape, false);
    std::vector<Tensor> xs(one_of({1, 2, 2, 3, 20}));
    for (Tensor& x : xs) x = between(0, 3) == 0 ? y : strided(ANYNPU_UINT32, shape, true);
    expect_output(make_op(ANYNPU_OP_ELTWISE, xs, {&y, 1}), [&](int64_t i, void* to) {
      uint32_t sum = 0;
      for (const Tensor& x : xs) sum += *at<uint32_t>(x, i);
      *static_cast<uint32_t*>(to) = sum;
    });
  });
}

double value_of(int code, bool is_fp4) {
  if (is_fp4)
    return std::array{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0}[code % 8] * (code < 8 ? 1 : -1);
  if (code % 128 == 127) return NAN;
  const int exponent = code / 8 % 16;
  return std::ldexp(code % 8 + (exponent > 0 ? 8 : 0), std::max(exponent, 1) - 10) *
         (code < 128 ? 1 : -1);
}

std::vector<double> values_of(const Tensor& data, const Tensor& scales) {
  const bool is_fp4 = data.dtype == ANYNPU_FLOAT4_E2M1_X2;
  const uint8_t* codes = static_cast<uint8_t*>(data.data);
  std::vector<double> values(element_count(scales) * 32);
  for (size_t i = 0; i < values.size(); ++i) {
    const int code = is_fp4 ? (codes[i / 2] >> (i % 2 * 4)) % 16 : codes[i];
    const int scale = static_cast<uint8_t*>(scales.data)[i / 32];
    values[i] = scale == 255 ? NAN : std::ldexp(value_of(code, is_fp4), scale - 127);
  }
  return values;
}

constexpr std::initializer_list<anynpu_dtype> kMxTypes{ANYNPU_FLOAT4_E2M1_X2, ANYNPU_FLOAT8_E4M3FN};

int64_t block_bytes(anynpu_dtype dtype) { return dtype == ANYNPU_FLOAT8_E4M3FN ? 32 : 16; }

TEST_F(Kernels, MxDequantizeReadsAnyBytes) {
  repeat_on_each_target(8, [&] {
    const anynpu_dtype dtype = one_of(kMxTypes);
    const std::array inputs{matrix(dtype, 150, 7 * block_bytes(dtype)),
                            matrix(ANYNPU_FLOAT8_E8M0, 150, 7)};
    const Tensor y = matrix(ANYNPU_FLOAT32, 150, 7 * 32);
    launch(make_op(ANYNPU_OP_MX_DEQUANTIZE, inputs, {&y, 1}));
    for (int64_t i = 0; const double value : values_of(inputs[0], inputs[1])) {
      const float got = *at<float>(y, i++);
      ASSERT_TRUE(std::isnan(value) ? std::isnan(got) : got == static_cast<float>(value)) << i;
    }
  });
}

TEST_F(Kernels, MxQuantizeFindsTheNearestCode) {
  repeat_on_each_target(8, [&] {
    const anynpu_dtype dtype = one_of(kMxTypes);
    const bool is_fp4 = dtype == ANYNPU_FLOAT4_E2M1_X2;
    const Tensor x = matrix(ANYNPU_FLOAT32, 40, 32);
    auto* values = static_cast<float*>(x.data);
    for (int64_t i = 0, exponent = 0; i < element_count(x); ++i) {
      if (i % 32 == 0) exponent = between(-145, 120);
      values[i] =
          std::ldexp(static_cast<float>(between(-63, 63)), exponent - one_of({0, 0, 2, 14}));
    }
    const std::array outputs{matrix(dtype, 40, block_bytes(dtype)),
                             matrix(ANYNPU_FLOAT8_E8M0, 40, 1)};
    launch(make_op(ANYNPU_OP_MX_QUANTIZE, {&x, 1}, outputs));
    for (int64_t i = 0; const double got : values_of(outputs[0], outputs[1])) {
      int exponent = -127;
      for (const float value : std::span(values + (i / 32 * 32), 32)) {
        if (value != 0) exponent = std::max(exponent, std::ilogb(value) - (is_fp4 ? 2 : 8));
      }
      ASSERT_EQ(*at(outputs[1], i / 32), exponent + 127);
      const double target = std::ldexp(std::abs(double{values[i]}), -exponent);
      int best = 0;
      for (int code = 1; code < (is_fp4 ? 8 : 127); ++code) {
        const double middle = (value_of(code - 1, is_fp4) + value_of(code, is_fp4)) / 2;
        if (target > middle || (target == middle && code % 2 == 0)) best = code;
      }
      ASSERT_EQ(got, std::copysign(std::ldexp(value_of(best, is_fp4), exponent), values[i++]));
    }
  });
}

TEST_F(Kernels, MxMatmulErrsOnlyByFloat32Accumulation) {
  repeat_on_each_target(30, [&] {
    const int64_t m = between(1, one_of({4, 16, 40}));
    const int64_t n = between(1, one_of({4, 110}));
    const int64_t blocks = between(1, one_of({3, 40}));
    const int64_t spread = one_of({0, 3, 3, 44, 60});
    const auto operand = [&](int64_t rows, int64_t center) {
      const anynpu_dtype dtype = between(0, 2) > 0 ? ANYNPU_FLOAT4_E2M1_X2 : ANYNPU_FLOAT8_E4M3FN;
      const Tensor data = matrix(dtype, rows, blocks * block_bytes(dtype));
      for (uint8_t& code : memory.back()) code -= code % 128 == 127 ? 1 : 0;
      const Tensor scales = matrix(ANYNPU_FLOAT8_E8M0, rows, blocks);
      for (uint8_t& scale : memory.back()) {
        scale = std::clamp<int64_t>(center + between(-spread, spread), 0, 255);
      }
      return std::pair(data, scales);
    };
    const int64_t center = between(0, 254);
    const auto [a, a_scale] = operand(m, center);
    const auto [b, b_scale] = operand(n, 230 - center);
    const Tensor y = matrix(ANYNPU_FLOAT32, m, n);
    launch(make_op(ANYNPU_OP_MX_MATMUL, std::array{a, a_scale, b, b_scale}, {&y, 1}));

    const auto left = values_of(a, a_scale);
    const auto right = values_of(b, b_scale);
    for (int64_t i = 0, k = blocks * 32; i < m * n; ++i) {
      double sum = 0;
      double size = 0;
      for (int64_t j = 0; j < k; ++j) {
        const double term = left[(i / n * k) + j] * right[(i % n * k) + j];
        sum += term;
        size += std::abs(term);
      }
      const float got = *at<float>(y, i);
      ASSERT_TRUE(std::isnan(sum) ? std::isnan(got)
                                  : got == static_cast<float>(sum) ||
                                        std::abs(got - sum) <= (size * 2e-6) + 2e-45)
          << describe(a) << describe(b) << " at " << i << ": " << got << " for " << sum;
    }
  });
}

}  // namespace
}  // namespace anynpu::test
