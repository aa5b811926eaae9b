// Matmul, alone and fused with a collective. Groups decompose the fused ops.
#include "ops/rules.h"

namespace anynpu {
namespace {

using namespace reference;

// Checks x, weight and bias, and returns the product's dtype and shape.
Tensor infer_product(const Inference& call, int dims) {
  const Tensor& x = call.op.inputs[0];
  const Tensor& weight = call.op.inputs[1];
  call.floating(x);
  call.dims(x, dims);
  call.dims(weight, dims);
  call.dtype(weight, x.dtype);
  Tensor shape = transposed(x);
  const int64_t n = shape.shape[dims - 1] = weight.shape[dims - 1];
  call.shape(weight, shape_of(shape));
  shape.shape[dims - 2] = x.shape[dims - 2];
  if (const Tensor* bias = bias_of(call.op)) {
    call.dtype(*bias, x.dtype);
    const bool whole = call.op.kind != ANYNPU_OP_ALL_GATHER_MATMUL && bias->dims == 2;
    const std::array matrix{x.shape[0], n};
    call.shape(*bias, std::span(matrix).last(whole ? 2 : 1));
  }
  return shape;
}

void infer_matmul(Inference& call) {
  const bool is_batch = call.op.inputs[0].dims == 3 && bias_of(call.op) == nullptr;
  const Tensor y = infer_product(call, is_batch ? 3 : 2);
  const bool widens = is_half(y.dtype) && call.chosen_dtype(y.dtype) == ANYNPU_FLOAT32;
  call.output(widens ? ANYNPU_FLOAT32 : y.dtype, shape_of(y));
}

void infer_fused_matmul(Inference& call) {
  const Op& op = call.op;
  Tensor y = infer_product(call, 2);
  if (op.reduce != ANYNPU_SUM && op.reduce != ANYNPU_AVG) call.refuse("expected SUM or AVG");
  int64_t& rows = y.shape[0];
  if (op.kind == ANYNPU_OP_MATMUL_REDUCE_SCATTER) {
    if (rows % call.ranks != 0) {
      call.refuse("x has {} rows; expected a multiple of the group size {}", rows, call.ranks);
    }
    rows /= call.ranks;
  }
  const bool gathers = op.kind == ANYNPU_OP_ALL_GATHER_MATMUL;
  if (gathers) rows *= call.ranks;
  call.output(y.dtype, shape_of(y));
  if (gathers) call.output(y.dtype, std::array{rows, op.inputs[0].shape[1]});
}

std::vector<Expected> matmul_reference(const Op& op, std::span<const Values> inputs) {
  const Tensor& x = op.inputs[0];
  const Tensor& y = op.outputs[0];
  const int64_t m = x.shape[x.dims - 2];
  const int64_t k = x.shape[x.dims - 1];
  const int64_t n = y.shape[y.dims - 1];
  Expected products;
  for (int64_t i = 0; i < (x.dims == 3 ? x.shape[0] : 1); ++i) {
    const auto matrix = [&](const Values& batch, int64_t count) {
      return Values(batch.begin() + (i * count), batch.begin() + ((i + 1) * count));
    };
    const Expected one =
        product(matrix(inputs[0], m * k), matrix(inputs[1], k * n), m, k, n, x.dtype);
    products.values.insert(products.values.end(), one.values.begin(), one.values.end());
    products.slack.insert(products.slack.end(), one.slack.begin(), one.slack.end());
  }
  std::vector<Expected> outputs{{Values(element_count(y)), Values(element_count(y))}};
  accumulate(outputs[0], products, scalar_of(op, 0), y.dtype);
  if (inputs.size() > 2 && scalar_of(op, 1) != 0) {
    accumulate(outputs[0], {inputs[2]}, scalar_of(op, 1), y.dtype);
  }
  if (op.kind == ANYNPU_OP_ALL_GATHER_MATMUL) outputs.push_back({inputs[0]});
  return outputs;
}

std::vector<Sample> matmul_samples(anynpu_dtype dtype) {
  if (is_integral(dtype)) return {};
  const Number big = big_value(dtype);
  const auto x = [&](bool by_columns) {
    return SampleTensor{dtype, {2, 3}, {big, 1, 1, 1, 2, 3}, by_columns};
  };
  const auto w = [&](bool by_columns) {
    return SampleTensor{dtype, {3, 2}, {1, 0, 1, 1, 1, -2}, by_columns};
  };
  const SampleTensor bias{dtype, {2}, {4, 1}};
  const bool required = dtype == ANYNPU_FLOAT32;
  std::vector<Sample> all{
      {"matmul", {x(false), w(true)}, {dtype}, {}, ANYNPU_SUM, required},
      {"matmul", {x(true), w(false)}, {dtype}, {}, ANYNPU_SUM, required},
      {"matmul with bias", {x(false), w(false), bias}, {dtype}},
      {"matmul with bias, scaled", {x(false), w(false), bias}, {dtype}, {2, -1}},
  };
  // The odd sum is lost if a float32 output passes through the inputs' type.
  const SampleTensor odd{dtype, {2, 3}, {big, 1, 0, 1, 2, 3}};
  if (is_half(dtype)) all.push_back({"matmul", {odd, w(true)}, {ANYNPU_FLOAT32}});
  return all;
}

bool matmul_each(Composer& composer, const Op& op) {
  const auto matrix = [](const Tensor& batch, int64_t index) {
    Tensor result = slice(batch, 0, index, 1);
    std::shift_left(result.shape, result.shape + 3, 1);
    std::shift_left(result.strides, result.strides + 3, 1);
    result.dims = 2;
    return result;
  };
  for (int64_t i = 0; i < op.outputs[0].shape[0]; ++i) {
    const std::array inputs{matrix(op.inputs[0], i), matrix(op.inputs[1], i)};
    const Tensor y = matrix(op.outputs[0], i);
    if (!composer.run(make_op(op.kind, inputs, {&y, 1}, op.reduce, scalars_of(op)))) return false;
  }
  return true;
}

bool matmul_widened(Composer& composer, const Op& op) {
  std::array inputs{op.inputs[0], op.inputs[1]};
  const Tensor& y = op.outputs[0];
  const bool narrows = y.dtype != ANYNPU_FLOAT32;
  const Tensor wide = narrows ? composer.temporary(ANYNPU_FLOAT32, shape_of(y)) : y;
  return composer.pack(inputs[0], ANYNPU_FLOAT32) && composer.pack(inputs[1], ANYNPU_FLOAT32) &&
         composer.run(make_op(op.kind, inputs, {&wide, 1})) && (!narrows || composer.copy(wide, y));
}

template <bool kWide>
bool matmul_then_add(Composer& composer, const Op& op) {
  const Tensor& y = op.outputs[0];
  const anynpu_dtype dtype = kWide && is_half(y.dtype) ? ANYNPU_FLOAT32 : y.dtype;
  std::vector terms{composer.temporary(dtype, shape_of(y))};
  if (!composer.run(make_op(op.kind, inputs_of(op).first(2), terms))) return false;
  // With beta 0 the bias is not read, even where it is NaN.
  if (const Tensor* bias = bias_of(op); bias != nullptr && scalar_of(op, 1) != 0) {
    Tensor term = *bias;
    if (term.dtype != dtype && !composer.pack(term, dtype)) return false;
    terms.push_back(broadcast_to(term, shape_of(y)));
  }
  return composer.run(make_op(ANYNPU_OP_ELTWISE, terms, {&y, 1}, ANYNPU_SUM,
                              scalars_of(op).first(std::min(op.scalar_count, terms.size()))));
}

bool decompose_matmul(Composer& composer, const Op& op) {
  const Tensor& x = op.inputs[0];
  const bool scales = scalar_of(op, 0) != 1;
  const bool plain = bias_of(op) == nullptr && !scales;
  if (plain && x.shape[x.dims - 1] == 0) return composer.clear(op.outputs[0]);
  if (composer.attempt(with_packed_inputs, op)) return true;
  if (x.dims == 3) return composer.attempt(matmul_each, op);
  if (plain) return is_half(x.dtype) && composer.attempt(matmul_widened, op);
  // A device that can't convert dtypes has to round a half product before it adds the bias. It
  // must not do so before alpha, which may bring an overflowing product back into range.
  return composer.attempt(matmul_then_add<true>, op) ||
         (!scales && composer.attempt(matmul_then_add<false>, op));
}

}  // namespace

const OpRules op_table::kMatmul{infer_matmul, matmul_reference, matmul_samples, decompose_matmul};
const OpRules op_table::kFusedMatmul{infer_fused_matmul, matmul_reference};

}  // namespace anynpu
