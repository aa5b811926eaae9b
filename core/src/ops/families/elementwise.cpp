// Copy, fill and eltwise.
#include <cmath>
#include <limits>

#include "ops/rules.h"

namespace anynpu {
namespace {

using namespace reference;

// ---- Copy ----

void infer_copy(Inference& call) {
  const Tensor& from = call.op.inputs[0];
  call.output(call.chosen_dtype(from.dtype), shape_of(from));
}

std::vector<Expected> copy_reference(const Op& op, std::span<const Values> inputs) {
  const anynpu_dtype to = op.outputs[0].dtype;
  // PyTorch takes float64 to the narrow floats by way of float32.
  const bool narrows = op.inputs[0].dtype == ANYNPU_FLOAT64 && to > ANYNPU_INT64 && size_of(to) < 4;
  Values values = inputs[0];
  for (Number& value : values) value = rounded(narrows ? static_cast<float>(value) : value, to);
  return {{.values = values, .signed_zeros = true}};
}

// Values that a conversion to or from the half type easily gets wrong.
SampleTensor edge_values(anynpu_dtype dtype, anynpu_dtype half) {
  const Number big = big_value(half);
  const Number largest = dtype == ANYNPU_FLOAT32   ? std::numeric_limits<float>::max()
                         : dtype == ANYNPU_FLOAT16 ? 65504
                                                   : 0x1.FEp127;
  return {dtype, {8}, {big + 1, big + 3, -0.0, 0x1p-24, largest, INFINITY, -INFINITY, NAN}};
}

// Calls add(input, output dtype) for the conversions between float32 and the half types.
template <typename Add>
void for_each_conversion(anynpu_dtype from, const Add& add) {
  for (const anynpu_dtype half : {ANYNPU_FLOAT16, ANYNPU_BFLOAT16}) {
    if (from == ANYNPU_FLOAT32) add(edge_values(from, half), half);
    if (from == half) add(edge_values(from, half), ANYNPU_FLOAT32);
  }
}

std::vector<Sample> copy_samples(anynpu_dtype dtype) {
  std::vector<Sample> all{{.name = "strided copy",
                           .inputs = {{dtype, {2, 2}, {1, 2, 3, big_value(dtype)}, true}},
                           .output = {dtype},
                           .is_required = dtype == ANYNPU_FLOAT32}};
  for_each_conversion(dtype, [&](const SampleTensor& input, anynpu_dtype to) {
    all.push_back({"conversion", {input}, {to}});
  });
  return all;
}

// For a device that converts only contiguous tensors.
bool convert_packed(Composer& composer, const Op& op) {
  Tensor from = op.inputs[0];
  const Tensor& to = op.outputs[0];
  const Tensor packed = is_contiguous(to) ? to : composer.temporary(to.dtype, shape_of(to));
  return composer.pack(from, from.dtype) &&
         composer.native(make_op(op.kind, {&from, 1}, {&packed, 1})) &&
         (is_contiguous(to) || composer.copy(packed, to));
}

bool decompose_copy(Composer& composer, const Op& op) {
  Tensor from = op.inputs[0];
  Tensor to = op.outputs[0];
  if (from.dtype != to.dtype) return composer.attempt(convert_packed, op);
  if (is_contiguous(from) && is_contiguous(to)) {
    return composer.on_stream([&](const Context& context) {
      copy_bytes(context, to.data, from.data, extent_bytes(to), ANYNPU_DEVICE_TO_DEVICE);
    });
  }
  // Each element becomes a last dim of bytes.
  if (from.dims == ANYNPU_MAX_DIMS) return false;
  for (Tensor* tensor : {&from, &to}) {
    const auto size = static_cast<int64_t>(size_of(std::exchange(tensor->dtype, ANYNPU_UINT8)));
    for (int d = 0; d < tensor->dims; ++d) tensor->strides[d] *= size;
    tensor->shape[tensor->dims] = size;
    tensor->strides[tensor->dims++] = 1;
  }
  return composer.native(make_op(ANYNPU_OP_COPY, {&from, 1}, {&to, 1}));
}

// ---- Fill ----

void infer_fill(Inference& call) {
  if (call.op.output_count == 0) call.refuse("expected the tensor to fill");
  call.output(call.op.outputs[0].dtype, shape_of(call.op.outputs[0]));
}

std::vector<Expected> fill_reference(const Op& op, std::span<const Values> /*inputs*/) {
  const Tensor& to = op.outputs[0];
  return {{Values(element_count(to), decode(static_cast<const std::byte*>(op.value), to.dtype))}};
}

std::vector<Sample> fill_samples(anynpu_dtype dtype) {
  return {{"fill", {}, {dtype, {3}, {big_value(dtype) + 2}}}};
}

bool decompose_fill(Composer& composer, const Op& op) {
  const Tensor& to = op.outputs[0];
  const std::span bytes(static_cast<const uint8_t*>(op.value), size_of(to.dtype));
  if (is_contiguous(to) && std::ranges::count(bytes, bytes[0]) == std::ssize(bytes)) {
    return composer.on_stream(
        [&](const Context& context) { set_bytes(context, to.data, bytes[0], extent_bytes(to)); });
  }
  // Set byte by byte: an upload would have to wait, since `value` lives for this call only.
  const Tensor element = composer.temporary(to.dtype, {});
  composer.on_stream([&](const Context& context) {
    for (size_t i = 0; i < bytes.size(); ++i) {
      set_bytes(context, static_cast<std::byte*>(element.data) + i, bytes[i], 1);
    }
  });
  return composer.copy(broadcast_to(element, shape_of(to)), to);
}

// ---- Eltwise ----

void infer_eltwise(Inference& call) {
  const Op& op = call.op;
  const Tensor& first = op.inputs[0];
  if (!is_reducible(first.dtype, op.reduce)) {
    call.refuse("{} is not defined for {}", name_of(op.reduce), name_of(first.dtype));
  }
  for (const Tensor& input : inputs_of(op).subspan(1)) {
    call.shape(input, shape_of(first));
    call.dtype(input, first.dtype);
  }
  const bool weighted = op.reduce == ANYNPU_SUM || op.reduce == ANYNPU_PREMUL_SUM;
  const size_t expected = weighted ? op.input_count : size_t{op.reduce == ANYNPU_AVG};
  if (op.scalar_count != 0 && op.scalar_count != expected) {
    call.refuse("got {} coefficients; expected none or {}", op.scalar_count, expected);
  }
  if (op.reduce == ANYNPU_AVG && op.scalar_count == 1 && !(op.scalars[0] >= 1)) {
    call.refuse("the divisor is {}; expected at least 1", op.scalars[0]);
  }
  const anynpu_dtype chosen = call.chosen_dtype(first.dtype);
  const bool converts = !is_integral(first.dtype) && is_reducible(chosen, ANYNPU_PREMUL_SUM);
  call.output(converts ? chosen : first.dtype, shape_of(first));
}

std::vector<Expected> eltwise_reference(const Op& op, std::span<const Values> inputs) {
  const anynpu_dtype dtype = op.inputs[0].dtype;
  const bool averages = op.reduce == ANYNPU_AVG;
  const bool has_divisor = averages && op.scalar_count == 1;
  Values values = has_divisor ? fold(inputs, dtype, ANYNPU_SUM)
                              : fold(inputs, dtype, op.reduce, scalars_of(op));
  for (size_t i = 0; has_divisor && i < values.size(); ++i) {
    values[i] /= op.scalars[0];
    if (is_integral(dtype)) values[i] = std::trunc(values[i]);
  }
  Expected expected = within_rounding(std::move(values), op.outputs[0].dtype, averages ? 1 : 0.5);
  expected.signed_zeros = inputs.size() == 1;
  return {expected};
}

// Only the extremes meet NaN, since a chip whose arithmetic saturates is still of use.
std::vector<Sample> eltwise_samples(anynpu_dtype dtype) {
  const Number big = big_value(dtype);
  const Number nan = is_integral(dtype) ? 1 : NAN;
  const auto pair = [&](const Values& a, const Values& b) {
    return std::vector<SampleTensor>{{dtype, {3}, a}, {dtype, {3}, b}};
  };
  const auto numbers = pair({big, 1, -3}, {2, 4, -7});
  const bool required = dtype == ANYNPU_FLOAT32;
  std::vector<Sample> all{
      {"add", numbers, {dtype}, {}, ANYNPU_SUM, required},
      {"multiply", numbers, {dtype}, {}, ANYNPU_PRODUCT},
      {"maximum", pair({big, nan, -3}, {2, 0, nan}), {dtype}, {}, ANYNPU_MAX, required},
      {"minimum", pair({-big, nan, 3}, {2, 4, nan}), {dtype}, {}, ANYNPU_MIN},
  };
  if (is_integral(dtype)) return all;
  all.push_back({"add", numbers, {dtype}, {2, -1}, ANYNPU_SUM, required});
  all.push_back({"scale", {{dtype, {3}, {big, -0.0, 3}}}, {dtype}, {0.5}});
  for_each_conversion(dtype, [&](const SampleTensor& input, anynpu_dtype to) {
    all.push_back({"scale", {input}, {to}});
  });
  return all;
}

// Any number of inputs, two at a time, in an accumulator that is rounded once.
bool fold_pairs(Composer& composer, const Op& op) {
  const Tensor& output = op.outputs[0];
  const anynpu_dtype dtype = op.inputs[0].dtype;
  const bool averages = op.reduce == ANYNPU_AVG;
  if (averages && is_integral(dtype)) return false;
  const anynpu_reduce_op reduce =
      averages || op.reduce == ANYNPU_PREMUL_SUM ? ANYNPU_SUM : op.reduce;
  const auto weight = [&](size_t i) { return averages ? 1 : scalar_of(op, i); };
  if (op.input_count == 1 && !averages && weight(0) == 1) {
    return composer.copy(op.inputs[0], output);
  }

  const bool rounds = !is_integral(dtype) && (reduce == ANYNPU_SUM || reduce == ANYNPU_PRODUCT);
  const anynpu_dtype wide = rounds && dtype != ANYNPU_FLOAT64 ? ANYNPU_FLOAT32 : dtype;
  const Tensor total = composer.temporary(wide, shape_of(output));
  const Tensor widened =
      wide != dtype || averages ? composer.temporary(wide, shape_of(output)) : Tensor{};
  const auto fold_in = [&](const Tensor& into, const Tensor& input, double factor) {
    const std::array pair{into, input};
    const std::array factors{1.0, factor};
    const Op step = make_op(ANYNPU_OP_ELTWISE, pair, {&into, 1}, reduce,
                            std::span(factors).first(factor == 1 ? 0 : 2));
    return composer.native(step) || composer.attempt(with_packed_inputs, step);
  };

  const bool starts_as_first = weight(0) == 1;
  if (!(starts_as_first ? composer.copy(op.inputs[0], total) : composer.clear(total, true))) {
    return false;
  }
  for (size_t i = starts_as_first ? 1 : 0; i < op.input_count; ++i) {
    if (wide != dtype && !composer.copy(op.inputs[i], widened)) return false;
    if (!fold_in(total, wide != dtype ? widened : op.inputs[i], weight(i))) return false;
  }
  if (!averages) return composer.copy(total, output);
  const double divisor = op.scalar_count > 0 ? op.scalars[0] : static_cast<double>(op.input_count);
  return composer.clear(widened, true) && fold_in(widened, total, 1 / divisor) &&
         composer.copy(widened, output);
}

bool decompose_eltwise(Composer& composer, const Op& op) {
  return composer.attempt(with_packed_inputs, op) || composer.attempt(fold_pairs, op);
}

}  // namespace

const OpRules op_table::kCopy{infer_copy, copy_reference, copy_samples, decompose_copy};
const OpRules op_table::kFill{infer_fill, fill_reference, fill_samples, decompose_fill};
const OpRules op_table::kEltwise{infer_eltwise, eltwise_reference, eltwise_samples,
                                 decompose_eltwise};

}  // namespace anynpu
