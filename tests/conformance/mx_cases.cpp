// The MX ops, against the OCP Microscaling formats 1.0.
#include <algorithm>
#include <cmath>

#include "target.h"

namespace anynpu::conformance {
namespace {

constexpr int64_t kBlock = 32;
constexpr int kScaleBias = 127;

// A matrix in an MX format: each element's value, and each block's scale byte.
struct MxMatrix {
  static MxMatrix quantize(anynpu_dtype format, int64_t rows, int64_t k, const Values& values) {
    MxMatrix result{format, rows, k};
    const int largest_exponent = format == ANYNPU_FLOAT4_E2M1_X2 ? 2 : 8;
    for (auto block = values.begin(); block != values.end(); block += kBlock) {
      Number most = 0;
      for (const Number value : std::span(block, kBlock)) most = std::max(most, std::abs(value));
      if (std::any_of(block, block + kBlock, [](Number value) { return std::isnan(value); })) {
        result.scales.push_back(255);
        result.elements.insert(result.elements.end(), kBlock, 0);
        continue;
      }
      most = std::min(most, 0x1p128L);
      const int exponent =
          most == 0 ? -kScaleBias : std::max(std::ilogb(most) - largest_exponent, -kScaleBias);
      result.scales.push_back(exponent + kScaleBias);
      for (const Number value : std::span(block, kBlock)) {
        result.elements.push_back(rounded(std::scalbn(value, -exponent), format));
      }
    }
    return result;
  }

  [[nodiscard]] Values dequantized() const {
    Values values = elements;
    for (size_t i = 0; i < values.size(); ++i) {
      const auto scale = static_cast<int>(scales[i / kBlock]);
      values[i] = scale == 255 ? NAN : std::scalbn(values[i], scale - kScaleBias);
    }
    return values;
  }

  [[nodiscard]] Values bytes() const {
    const size_t per_byte = format == ANYNPU_FLOAT4_E2M1_X2 ? 2 : 1;
    Values packed(elements.size() / per_byte);
    for (size_t i = 0; i < elements.size(); ++i) {
      std::byte code{};
      encode(elements[i], format, &code);
      packed[i / per_byte] += std::to_integer<int>(code) << (4 * (i % per_byte));
    }
    return packed;
  }

  // Data and scale, either holding these bytes or expected to.
  std::array<Tensor, 2> place(Arena& arena, bool as_output) const {
    const std::array contents{bytes(), scales};
    std::array<Tensor, 2> tensors{};
    for (size_t i = 0; i < 2; ++i) {
      tensors[i] = arena.tensor(ANYNPU_UINT8, {rows, std::ssize(contents[i]) / rows});
      as_output ? arena.expect(tensors[i], {contents[i]}) : arena.write(tensors[i], contents[i]);
      tensors[i].dtype = i == 0 ? format : ANYNPU_FLOAT8_E8M0;
    }
    return tensors;
  }

  anynpu_dtype format;
  int64_t rows;
  int64_t k;
  Values elements;
  Values scales;
};

// Blocks of different magnitudes, of which the second is all zeros.
Values blocks_of(anynpu_dtype dtype, size_t count, uint64_t seed) {
  Values values = random_values(dtype, count, seed);
  for (size_t i = 0; i < count; ++i) {
    const auto block = static_cast<int>(i / kBlock);
    values[i] = block == 1 ? 0 : rounded(std::scalbn(values[i], (block * 5 % 9) - 4), dtype);
  }
  return values;
}

MxMatrix random_matrix(anynpu_dtype format, int64_t rows, int64_t k, uint64_t seed) {
  return MxMatrix::quantize(format, rows, k, blocks_of(ANYNPU_FLOAT32, rows * k, seed));
}

// Rows of one block each: at both ends of the range, and just above a tie of either format.
Values extreme_blocks(anynpu_dtype dtype) {
  Values values;
  const auto add_block = [&](int exponent, const Values& first) {
    Values block = random_values(dtype, kBlock, values.size());
    for (Number& value : block) value = std::scalbn(value, exponent);
    std::ranges::copy(first, block.begin());
    for (const Number value : block) values.push_back(rounded(value, dtype));
  };
  const int top = dtype == ANYNPU_FLOAT16 ? 15 : 127;
  add_block(top, {INFINITY, -INFINITY});
  add_block(top, {});
  add_block(0, {-INFINITY});
  add_block(0, {1, NAN, INFINITY});
  add_block(-200, {0.0, -0.0});
  for (const int exponent : {-20, -117, -118, -123, -124, -126, -130}) add_block(exponent, {});
  const Number above = 1 + epsilon(dtype);
  add_block(0, {4, 2.5 * above, -1.25 * above, 1.0625 * above, 0.25 * above});
  return values;
}

void check_quantize(Target& target, anynpu_dtype format, anynpu_dtype dtype, int64_t k,
                    const Values& values) {
  const int64_t rows = std::ssize(values) / k;
  Arena& arena = target.fresh_arena();
  const Tensor x = arena.tensor(dtype, {rows, k}, values);
  const auto outputs = MxMatrix::quantize(format, rows, k, values).place(arena, true);
  arena.run([&] { target.run(make_op(ANYNPU_OP_MX_QUANTIZE, {&x, 1}, outputs)); });
}

void check_dequantize(Target& target, anynpu_dtype format, anynpu_dtype dtype, int64_t k) {
  MxMatrix matrix = random_matrix(format, 7, k, 2);
  matrix.scales.back() = 255;
  Values values = matrix.dequantized();
  for (Number& value : values) value = rounded(value, dtype);
  Arena& arena = target.fresh_arena();
  const auto inputs = matrix.place(arena, false);
  const Tensor y = arena.tensor(dtype, {matrix.rows, k});
  arena.expect(y, {values});
  arena.run([&] { target.run(make_op(ANYNPU_OP_MX_DEQUANTIZE, inputs, {&y, 1})); });
}

void check_mx_matmul(Target& target, const MxMatrix& a, const MxMatrix& b, anynpu_dtype dtype,
                     bool has_bias) {
  const auto [m, k, n] = std::tuple(a.rows, a.k, b.rows);
  const Values b_values = b.dequantized();
  Values w(k * n);
  for (int64_t i = 0; i < k * n; ++i) w[i] = b_values[(i % n * k) + (i / n)];
  Expected expected{Values(m * n), Values(m * n)};
  accumulate(expected, product(a.dequantized(), w, m, k, n, ANYNPU_FLOAT32), 1, dtype);
  Arena& arena = target.fresh_arena();
  const auto [a_data, a_scale] = a.place(arena, false);
  const auto [b_data, b_scale] = b.place(arena, false);
  std::vector inputs{a_data, a_scale, b_data, b_scale};
  if (has_bias) {
    const Values bias = random_values(ANYNPU_FLOAT32, n, 5);
    inputs.push_back(arena.tensor(ANYNPU_FLOAT32, {n}, bias));
    accumulate(expected, {bias}, 1, dtype);
  }
  const Tensor y = arena.tensor(dtype, {m, n});
  arena.expect(y, expected);
  arena.run([&] { target.run(make_op(ANYNPU_OP_MX_MATMUL, inputs, {&y, 1})); });
}

}  // namespace

void check_mx(Section& section, Target& target) {
  for (const anynpu_dtype format : {ANYNPU_FLOAT4_E2M1_X2, ANYNPU_FLOAT8_E4M3FN}) {
    for (const anynpu_dtype dtype : {ANYNPU_FLOAT16, ANYNPU_BFLOAT16, ANYNPU_FLOAT32}) {
      section.check(std::format("mx_quantize {}, {}, extremes", name_of(format), name_of(dtype)),
                    [&] { check_quantize(target, format, dtype, kBlock, extreme_blocks(dtype)); });
      for (const int64_t k : {96, 128}) {
        const std::string what = std::format("{}, {}, K={}", name_of(format), name_of(dtype), k);
        section.check("mx_quantize " + what, [&] {
          check_quantize(target, format, dtype, k, blocks_of(dtype, 7 * k, 1));
        });
        section.check("mx_dequantize " + what, [&] { check_dequantize(target, format, dtype, k); });
        for (const int64_t m : {1, 21}) {
          section.check(std::format("mx_matmul {}, M={}", what, m), [&] {
            check_mx_matmul(target, random_matrix(format, m, k, 3), random_matrix(format, 19, k, 4),
                            dtype, m > 1);
          });
        }
      }
    }
    for (const int scale : {134, 255}) {
      section.check(std::format("mx_matmul {}, scale byte {}", name_of(format), scale), [&] {
        MxMatrix a{format, 1, 2 * kBlock, Values(2 * kBlock), Values(2, kScaleBias)};
        a.elements[0] = 1;
        MxMatrix b = a;
        b.scales[0] = scale;
        check_mx_matmul(target, a, b, ANYNPU_FLOAT32, false);
      });
    }
  }
}

}  // namespace anynpu::conformance
