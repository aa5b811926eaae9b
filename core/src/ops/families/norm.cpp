// Normalisation of rows.
#include <cmath>

#include "ops/rules.h"

namespace anynpu {
namespace {

using namespace reference;

// Checks the two, and returns what their rstd is like.
Tensor infer_rstd(const Inference& call, const Tensor& x, const Tensor& weight) {
  call.floating(x);
  call.dims(x, 2);
  call.dtype(weight, x.dtype);
  call.shape(weight, shape_of(x).last(1));
  return contiguous_tensor(nullptr, is_half(x.dtype) ? ANYNPU_FLOAT32 : x.dtype, {x.shape[0], 1});
}

void infer_rms_norm(Inference& call) {
  const Tensor& x = call.op.inputs[0];
  const Tensor rstd = infer_rstd(call, x, call.op.inputs[1]);
  call.output(x.dtype, shape_of(x));
  call.output(rstd.dtype, shape_of(rstd));
}

void infer_rms_norm_backward(Inference& call) {
  const Tensor* inputs = call.op.inputs;
  const Tensor& x = inputs[1];
  const Tensor rstd = infer_rstd(call, x, inputs[3]);
  call.dtype(inputs[0], x.dtype);
  call.shape(inputs[0], shape_of(x));
  call.dtype(inputs[2], rstd.dtype);
  call.shape(inputs[2], shape_of(rstd));
  call.output(x.dtype, shape_of(x));
  call.output(x.dtype, shape_of(inputs[3]));
}

// A card may round a half value twice, and approximates the square root.
Number roundings_in_norm(anynpu_dtype dtype) { return is_half(dtype) ? 2 : 128; }

std::vector<Expected> rms_norm_reference(const Op& op, std::span<const Values> inputs) {
  const Values& x = inputs[0];
  const Values& weight = inputs[1];
  const size_t n = weight.size();
  Values y(x.size());
  Values rstd(op.inputs[0].shape[0]);
  for (size_t row = 0; row < rstd.size(); ++row) {
    Number squares = 0;
    for (const Number value : std::span(x).subspan(row * n, n)) squares += value * value;
    rstd[row] = 1 / std::sqrt((squares / n) + op.scalars[0]);
    for (size_t j = 0; j < n; ++j) y[(row * n) + j] = x[(row * n) + j] * rstd[row] * weight[j];
  }
  const auto near = [](const Values& values, const Tensor& output) {
    return within_rounding(values, output.dtype, roundings_in_norm(output.dtype));
  };
  return {near(y, op.outputs[0]), near(rstd, op.outputs[1])};
}

std::vector<Expected> rms_norm_backward_reference(const Op& op, std::span<const Values> inputs) {
  const auto& [grad, x, rstd, weight] = std::tie(inputs[0], inputs[1], inputs[2], inputs[3]);
  const size_t n = weight.size();
  const Number relative = roundings_in_norm(op.inputs[0].dtype) * epsilon(op.inputs[0].dtype);
  std::vector<Expected> grads{{Values(x.size()), Values(x.size())}, {Values(n), Values(n)}};
  const auto add = [&](Expected& sum, size_t index, Number term) {
    sum.values[index] += term;
    sum.slack[index] += relative * std::abs(term);
  };
  for (size_t row = 0; row < rstd.size(); ++row) {
    Number mean = 0;
    for (size_t j = 0, i = row * n; j < n; ++j, ++i) {
      mean += grad[i] * weight[j] * x[i] * rstd[row] / n;
    }
    for (size_t j = 0, i = row * n; j < n; ++j, ++i) {
      add(grads[0], i, grad[i] * weight[j] * rstd[row]);
      add(grads[0], i, -x[i] * rstd[row] * mean * rstd[row]);
      add(grads[1], j, grad[i] * x[i] * rstd[row]);
    }
  }
  return grads;
}

// With eps 1/4, the rows have an rstd of 1/2 and 1/4.
SampleTensor norm_rows(anynpu_dtype dtype) { return {dtype, {2, 4}, {1, -2, 3, 1, 7, -3, 2, 1}}; }
SampleTensor norm_weight(anynpu_dtype dtype) { return {dtype, {4}, {2, -1, 0.5, 3}}; }

std::vector<Sample> rms_norm_samples(anynpu_dtype dtype) {
  if (is_integral(dtype)) return {};
  return {{.name = "rms_norm",
           .inputs = {norm_rows(dtype), norm_weight(dtype)},
           .output = {dtype},
           .scalars = {0.25},
           .is_exact = false}};
}

std::vector<Sample> rms_norm_backward_samples(anynpu_dtype dtype) {
  if (is_integral(dtype)) return {};
  return {{.name = "rms_norm_backward",
           .inputs = {{dtype, {2, 4}, {1, 2, -1, 3, 2, 1, 4, -1}},
                      norm_rows(dtype),
                      {ANYNPU_FLOAT32, {2, 1}, {0.5, 0.25}},
                      norm_weight(dtype)},
           .output = {dtype},
           .is_exact = false}};
}

// With no rows the weight still has a gradient, which no vendor's kernel writes.
bool decompose_rms_norm_backward(Composer& composer, const Op& op) {
  return op.inputs[0].shape[0] == 0 && composer.clear(op.outputs[1]);
}

}  // namespace

const OpRules op_table::kRmsNorm{infer_rms_norm, rms_norm_reference, rms_norm_samples, nullptr,
                                 /*host_runs_reference=*/true};
const OpRules op_table::kRmsNormBackward{infer_rms_norm_backward, rms_norm_backward_reference,
                                         rms_norm_backward_samples, decompose_rms_norm_backward,
                                         /*host_runs_reference=*/true};

}  // namespace anynpu
