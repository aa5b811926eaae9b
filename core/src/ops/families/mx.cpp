// The MX ops, after the OCP Microscaling formats 1.0.
#include <cmath>

#include "ops/rules.h"

namespace anynpu {
namespace {

using namespace reference;

constexpr int64_t kMxBlock = 32;
constexpr int kScaleBias = 127;
constexpr int kNanScale = 255;

// The rows and K of the values that `data` and `scale` hold.
std::array<int64_t, 2> infer_mx_shape(const Inference& call, const Tensor& data,
                                      const Tensor& scale) {
  call.dims(data, 2);
  const bool packed = data.dtype == ANYNPU_FLOAT4_E2M1_X2;
  if (!packed) call.dtype(data, ANYNPU_FLOAT8_E4M3FN);
  const int64_t k = data.shape[1] * (packed ? 2 : 1);
  if (k % kMxBlock != 0) {
    call.refuse("{} holds K = {}; expected a multiple of {}", call.name(data), k, kMxBlock);
  }
  call.dtype(scale, ANYNPU_FLOAT8_E8M0);
  call.shape(scale, std::array{data.shape[0], k / kMxBlock});
  return {data.shape[0], k};
}

anynpu_dtype chosen_float(const Inference& call) {
  if (call.op.output_count > 0) call.floating(call.op.outputs[0]);
  return call.chosen_dtype(ANYNPU_BFLOAT16);
}

void infer_mx_quantize(Inference& call) {
  const Tensor& x = call.op.inputs[0];
  call.floating(x);
  call.dims(x, 2);
  const int64_t k = x.shape[1];
  if (k % kMxBlock != 0) call.refuse("x holds K = {}; expected a multiple of {}", k, kMxBlock);
  const bool packed = call.chosen_dtype(ANYNPU_FLOAT4_E2M1_X2) == ANYNPU_FLOAT4_E2M1_X2;
  call.output(packed ? ANYNPU_FLOAT4_E2M1_X2 : ANYNPU_FLOAT8_E4M3FN,
              std::array{x.shape[0], packed ? k / 2 : k});
  call.output(ANYNPU_FLOAT8_E8M0, std::array{x.shape[0], k / kMxBlock});
}

void infer_mx_dequantize(Inference& call) {
  call.output(chosen_float(call), infer_mx_shape(call, call.op.inputs[0], call.op.inputs[1]));
}

void infer_mx_matmul(Inference& call) {
  const Tensor* inputs = call.op.inputs;
  const auto [m, k] = infer_mx_shape(call, inputs[0], inputs[1]);
  const auto [n, b_k] = infer_mx_shape(call, inputs[2], inputs[3]);
  if (b_k != k) call.refuse("b holds K = {}; expected {}, as in a", b_k, k);
  if (const Tensor* bias = bias_of(call.op)) {
    call.dtype(*bias, ANYNPU_FLOAT32);
    call.shape(*bias, std::array{n});
  }
  call.output(chosen_float(call), std::array{m, n});
}

std::vector<Expected> mx_quantize_reference(const Op& op, std::span<const Values> inputs) {
  const anynpu_dtype format = op.outputs[0].dtype;
  const bool packed = format == ANYNPU_FLOAT4_E2M1_X2;
  Values data(element_count(op.outputs[0]));
  Values scales;
  for (size_t start = 0; start < inputs[0].size(); start += kMxBlock) {
    const auto block = std::span(inputs[0]).subspan(start, kMxBlock);
    if (std::ranges::any_of(block, [](Number value) { return std::isnan(value); })) {
      scales.push_back(kNanScale);
      continue;
    }
    Number most = 0;
    for (const Number value : block) most = std::max(most, std::min(std::abs(value), 0x1p128L));
    const int exponent =
        most == 0 ? -kScaleBias : std::max(std::ilogb(most) - (packed ? 2 : 8), -kScaleBias);
    scales.push_back(exponent + kScaleBias);
    for (size_t i = start; i < start + kMxBlock; ++i) {
      const Number value = std::scalbn(inputs[0][i], -exponent);
      if (packed) data[i / 2] += encode_fp4(value) << (4 * (i % 2));
      if (!packed) data[i] = rounded(value, format);
    }
  }
  return {{.values = data, .signed_zeros = true}, {scales}};
}

Values dequantized(anynpu_dtype format, const Values& data, const Values& scales) {
  Values values(scales.size() * kMxBlock);
  for (size_t i = 0; i < values.size(); ++i) {
    const Number element = format == ANYNPU_FLOAT4_E2M1_X2
                               ? decode_fp4((static_cast<int>(data[i / 2]) >> (4 * (i % 2))) & 15)
                               : data[i];
    const auto scale = static_cast<int>(scales[i / kMxBlock]);
    values[i] = scale == kNanScale ? NAN : std::scalbn(element, scale - kScaleBias);
  }
  return values;
}

std::vector<Expected> mx_dequantize_reference(const Op& op, std::span<const Values> inputs) {
  Values values = dequantized(op.inputs[0].dtype, inputs[0], inputs[1]);
  for (Number& value : values) value = rounded(value, op.outputs[0].dtype);
  return {{values}};
}

std::vector<Expected> mx_matmul_reference(const Op& op, std::span<const Values> inputs) {
  const Tensor& y = op.outputs[0];
  const auto [m, k, n] = std::tuple(y.shape[0], op.inputs[1].shape[1] * kMxBlock, y.shape[1]);
  const Values b = dequantized(op.inputs[2].dtype, inputs[2], inputs[3]);
  Values w(k * n);
  for (int64_t i = 0; i < k * n; ++i) w[i] = b[(i % n * k) + (i / n)];
  const Values a = dequantized(op.inputs[0].dtype, inputs[0], inputs[1]);
  Expected expected{Values(m * n), Values(m * n)};
  accumulate(expected, product(a, w, m, k, n, ANYNPU_FLOAT32), 1, y.dtype);
  if (inputs.size() > 4) accumulate(expected, {inputs[4]}, 1, y.dtype);
  return {expected};
}

// Two rows of whole numbers that are small enough for every sum of products to be exact.
SampleTensor two_rows(anynpu_dtype dtype, int64_t columns, int first) {
  Values values(2 * columns);
  for (int i = 0; Number& value : values) value = first + (i++ * 5 % 7);
  return {dtype, {2, columns}, values};
}

// The sample make(data, scales) for each format.
template <typename Make>
std::vector<Sample> samples_by_format(anynpu_dtype dtype, const Make& make) {
  if (is_integral(dtype)) return {};
  const SampleTensor scales{ANYNPU_FLOAT8_E8M0, {2, 2}, {127, 126, 125, 128}};
  return {make(two_rows(ANYNPU_FLOAT4_E2M1_X2, kMxBlock, 0x9C), scales),
          make(two_rows(ANYNPU_FLOAT8_E4M3FN, 2 * kMxBlock, -3), scales)};
}

std::vector<Sample> mx_quantize_samples(anynpu_dtype dtype) {
  return samples_by_format(dtype, [&](const SampleTensor& data, const SampleTensor& /*scales*/) {
    return Sample{"mx_quantize", {two_rows(dtype, 2 * kMxBlock, -1)}, {data.dtype}};
  });
}

std::vector<Sample> mx_dequantize_samples(anynpu_dtype dtype) {
  return samples_by_format(dtype, [&](const SampleTensor& data, const SampleTensor& scales) {
    return Sample{"mx_dequantize", {data, scales}, {dtype}};
  });
}

std::vector<Sample> mx_matmul_samples(anynpu_dtype dtype) {
  return samples_by_format(dtype, [&](const SampleTensor& data, const SampleTensor& scales) {
    return Sample{"mx_matmul", {data, scales, data, scales}, {dtype}};
  });
}

}  // namespace

const OpRules op_table::kMxQuantize{infer_mx_quantize, mx_quantize_reference, mx_quantize_samples};
const OpRules op_table::kMxDequantize{infer_mx_dequantize, mx_dequantize_reference,
                                      mx_dequantize_samples};
const OpRules op_table::kMxMatmul{infer_mx_matmul, mx_matmul_reference, mx_matmul_samples};

}  // namespace anynpu
