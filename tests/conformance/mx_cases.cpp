// The MX ops, against the OCP Microscaling formats 1.0.
#include <algorithm>
#include <cmath>

#include "target.h"

namespace anynpu::conformance {
namespace {

constexpr int64_t kBlock = 32;
constexpr int kScaleBias = 127;

// A matrix in an MX format, as the reference holds it.
struct MxMatrix {
  [[nodiscard]] Shape data_shape() const {
    return {rows, format == ANYNPU_FLOAT8_E4M3FN ? k : k / 2};
  }
  [[nodiscard]] Shape scale_shape() const { return {rows, k / kBlock}; }
  [[nodiscard]] std::array<Tensor, 2> place(Arena& arena) const {
    return {arena.tensor(format, data_shape(), data),
            arena.tensor(ANYNPU_FLOAT8_E8M0, scale_shape(), scales)};
  }

  anynpu_dtype format;
  int64_t rows;
  int64_t k;
  Values data;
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
  const Tensor x = contiguous_tensor(nullptr, ANYNPU_FLOAT32, {rows, k});
  const Tensor data = contiguous_tensor(nullptr, format, MxMatrix{format, rows, k}.data_shape());
  const auto quantized = outputs_for(make_op(ANYNPU_OP_MX_QUANTIZE, {&x, 1}, {&data, 1}),
                                     std::array{blocks_of(ANYNPU_FLOAT32, rows * k, seed)});
  return {format, rows, k, quantized[0].values, quantized[1].values};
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
  const MxMatrix matrix{format, rows, k};
  const std::array outputs{arena.tensor(format, matrix.data_shape()),
                           arena.tensor(ANYNPU_FLOAT8_E8M0, matrix.scale_shape())};
  target.check(make_op(ANYNPU_OP_MX_QUANTIZE, {&x, 1}, outputs));
}

void check_dequantize(Target& target, anynpu_dtype format, anynpu_dtype dtype, int64_t k) {
  MxMatrix matrix = random_matrix(format, 7, k, 2);
  matrix.scales.back() = 255;
  Arena& arena = target.fresh_arena();
  const Tensor y = arena.tensor(dtype, {matrix.rows, k});
  target.check(make_op(ANYNPU_OP_MX_DEQUANTIZE, matrix.place(arena), {&y, 1}));
}

void check_mx_matmul(Target& target, const MxMatrix& a, const MxMatrix& b, anynpu_dtype dtype,
                     bool has_bias) {
  Arena& arena = target.fresh_arena();
  const auto [a_data, a_scale] = a.place(arena);
  const auto [b_data, b_scale] = b.place(arena);
  std::vector inputs{a_data, a_scale, b_data, b_scale};
  if (has_bias) {
    inputs.push_back(
        arena.tensor(ANYNPU_FLOAT32, {b.rows}, random_values(ANYNPU_FLOAT32, b.rows, 5)));
  }
  const Tensor y = arena.tensor(dtype, {a.rows, b.rows});
  target.check(make_op(ANYNPU_OP_MX_MATMUL, inputs, {&y, 1}));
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
        a.data[0] = format == ANYNPU_FLOAT8_E4M3FN ? 1 : encode_fp4(1);
        MxMatrix b = a;
        b.scales[0] = scale;
        check_mx_matmul(target, a, b, ANYNPU_FLOAT32, false);
      });
    }
  }
}

}  // namespace anynpu::conformance
