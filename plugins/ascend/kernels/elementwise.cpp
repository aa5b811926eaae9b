// COPY, FILL and ELTWISE.
#include <algorithm>

#include "plugins/ascend/kernels/kernels.h"

namespace anynpu::ascend {
namespace {

// A type that aclnn can move and that has the same size, if there is one.
std::optional<anynpu_dtype> carrier(anynpu_dtype dtype) {
  if (is_arithmetic(dtype)) return dtype;
  switch (size_of(dtype)) {
    case 1:
      return ANYNPU_UINT8;
    case 2:
      return ANYNPU_INT16;
    case 4:
      return ANYNPU_INT32;
    case 8:
      return ANYNPU_INT64;
    default:
      return std::nullopt;
  }
}

// Complex numbers may be aligned only as their parts are.
bool can_carry(const Tensor& tensor) {
  return carrier(tensor.dtype) &&
         reinterpret_cast<uintptr_t>(tensor.data) % size_of(tensor.dtype) == 0;
}

// Whether a fill gives all bytes of a contiguous tensor one value.
bool is_byte_fill(const Op& op) {
  const std::span bytes(static_cast<const uint8_t*>(op.value), size_of(op.outputs[0].dtype));
  return is_contiguous(op.outputs[0]) && std::ranges::count(bytes, bytes[0]) == std::ssize(bytes);
}

// Not aclrtMemsetAsync: on A2 and A3 that fills host memory and uploads it.
void fill_bytes(const Tensor& contiguous, uint8_t value, const anynpu_call& call) {
  const auto count = static_cast<int64_t>(extent_bytes(contiguous));
  run_operator(ACLNN(InplaceFillScalar), call,
               contiguous_tensor(contiguous.data, ANYNPU_UINT8, {count}),
               Scalar::of(ANYNPU_UINT8, &value));
}

bool is_byte_copy(const Tensor& from, const Tensor& to) {
  return from.dtype == to.dtype && is_contiguous(from) && is_contiguous(to);
}

// Casts to the narrow integers are documented as exact only within a range.
bool can_convert(anynpu_dtype from, anynpu_dtype to) {
  if (!is_arithmetic(from) || !is_arithmetic(to)) return false;
  return from == ANYNPU_BOOL || to == ANYNPU_BOOL || !is_integral(to) || size_of(to) >= 4;
}

bool is_selection(anynpu_reduce_op reduce) { return reduce == ANYNPU_MIN || reduce == ANYNPU_MAX; }

// On bool, every reduction is one of the bitwise ones.
anynpu_reduce_op effective_op(anynpu_dtype dtype, anynpu_reduce_op reduce) {
  if (dtype != ANYNPU_BOOL) return reduce;
  if (reduce == ANYNPU_SUM || reduce == ANYNPU_MAX) return ANYNPU_BOR;
  return reduce == ANYNPU_PRODUCT || reduce == ANYNPU_MIN ? ANYNPU_BAND : reduce;
}

void add(const Tensor& a, Tensor b, double coefficient, const Tensor& y, const anynpu_call& call) {
  constexpr int64_t kOne = 1;
  if (is_integral(a.dtype)) {
    return run_operator(ACLNN(Add), call, a, b, Scalar::of(ANYNPU_INT64, &kOne), y);
  }
  // aclnnAdd drops a coefficient that is 1 as a float32.
  if (a.dtype == ANYNPU_FLOAT64 && coefficient != 1 && static_cast<float>(coefficient) == 1) {
    const Tensor scaled = workspace_tensor(call, a.dtype, shape_of(b));
    combine(ANYNPU_PRODUCT, b, constant(call, a.dtype, Scalar::of(coefficient)), scaled, call);
    b = scaled;
    coefficient = 1;
  }
  run_operator(ACLNN(Add), call, a, b, Scalar::of(coefficient), y);
}

// By a tensor, because aclnn turns a division by a scalar into a product with its reciprocal.
void divide(const Tensor& sum, double divisor, const Tensor& y, const anynpu_call& call) {
  run_operator(ACLNN(Div), call, sum, constant(call, sum.dtype, Scalar::of(divisor)), y);
}

// The type of the running result. Coefficients never meet a half type, to which aclnn would round
// them.
anynpu_dtype accumulator_type(const Op& op) {
  const anynpu_dtype input = op.inputs[0].dtype;
  const anynpu_dtype output = op.outputs[0].dtype;
  if (is_integral(input) || is_selection(op.reduce)) return input;
  if (input == ANYNPU_FLOAT64 || output == ANYNPU_FLOAT64) return ANYNPU_FLOAT64;
  const bool rounds_once =
      op.input_count <= 2 && op.scalar_count == 0 && op.reduce != ANYNPU_AVG && input == output;
  return rounds_once ? input : ANYNPU_FLOAT32;
}

}  // namespace

void combine(anynpu_reduce_op reduce, const Tensor& a, const Tensor& b, const Tensor& y,
             const anynpu_call& call, double coefficient) {
  switch (reduce) {
    case ANYNPU_PRODUCT:
      return run_operator(ACLNN(Mul), call, a, b, y);
    case ANYNPU_MIN:
      return run_operator(ACLNN(Minimum), call, a, b, y);
    case ANYNPU_MAX:
      return run_operator(ACLNN(Maximum), call, a, b, y);
    case ANYNPU_BAND:
      return run_operator(ACLNN(BitwiseAndTensor), call, a, b, y);
    case ANYNPU_BOR:
      return run_operator(ACLNN(BitwiseOrTensor), call, a, b, y);
    case ANYNPU_BXOR:
      return run_operator(ACLNN(BitwiseXorTensor), call, a, b, y);
    default:
      return add(a, b, coefficient, y, call);
  }
}

bool supports_copy(const Op& op) {
  const Tensor& from = op.inputs[0];
  const Tensor& to = op.outputs[0];
  if (from.dtype != to.dtype) return can_convert(from.dtype, to.dtype);
  return is_byte_copy(from, to) || (can_carry(from) && can_carry(to));
}

void copy_tensor(const Tensor& from, const Tensor& to, const anynpu_call& call) {
  if (is_byte_copy(from, to)) {
    if (from.data == to.data) return;
    const size_t bytes = extent_bytes(to);
    call_acl(cann().acl.aclrtMemcpyAsync, to.data, bytes, from.data, bytes,
             ACL_MEMCPY_DEVICE_TO_DEVICE, call.stream);
  } else {
    run_operator(ACLNN(InplaceCopy), call, as_type(to, carrier(to.dtype).value()),
                 as_type(from, carrier(from.dtype).value()));
  }
}

void run_copy(const Op& op, const anynpu_call& call) {
  copy_tensor(op.inputs[0], op.outputs[0], call);
}

void clear_tensor(const Tensor& contiguous, const anynpu_call& call) {
  fill_bytes(contiguous, 0, call);
}

bool supports_fill(const Op& op) { return can_carry(op.outputs[0]) || is_byte_fill(op); }

void run_fill(const Op& op, const anynpu_call& call) {
  if (!can_carry(op.outputs[0])) {
    return fill_bytes(op.outputs[0], *static_cast<const uint8_t*>(op.value), call);
  }
  Tensor to = as_type(op.outputs[0], carrier(op.outputs[0].dtype).value());
  for (int d = 0; d < to.dims; ++d) {
    if (to.strides[d] == 0) to.shape[d] = 1;  // an output must not overlap itself
  }
  run_operator(ACLNN(InplaceFillScalar), call, to, Scalar::of(to.dtype, op.value));
}

bool supports_eltwise(const Op& op) {
  const anynpu_dtype dtype = op.inputs[0].dtype;
  if (!is_arithmetic(dtype) || !is_arithmetic(op.outputs[0].dtype)) return false;
  switch (op.reduce) {
    case ANYNPU_SUM:
      return !is_integral(dtype) || op.scalar_count == 0;
    case ANYNPU_AVG:
      return !is_integral(dtype);  // aclnn divides integers as floats
    case ANYNPU_MIN:
    case ANYNPU_MAX:
      return is_integral(dtype) || cann().chip.keeps_nan;
    case ANYNPU_PRODUCT:
      return true;
    case ANYNPU_BAND:
    case ANYNPU_BOR:
    case ANYNPU_BXOR:
      return is_integral(dtype);
    default:
      return false;
  }
}

void run_eltwise(const Op& op, const anynpu_call& call) {
  const auto inputs = inputs_of(op);
  const Tensor& y = op.outputs[0];
  const bool averages = op.reduce == ANYNPU_AVG;
  const auto coefficient = [&](size_t i) {
    return op.reduce == ANYNPU_SUM && op.scalar_count != 0 ? op.scalars[i] : 1.0;
  };
  const anynpu_dtype dtype = accumulator_type(op);

  // The running result lives in y, unless that would overwrite an input that is still needed.
  const bool y_is_free = y.dtype == dtype && std::ranges::none_of(inputs.subspan(1), [&](auto& x) {
                           return x.data == y.data;
                         });
  std::optional<Tensor> storage = y_is_free ? std::optional(y) : std::nullopt;
  const auto accumulator = [&]() -> const Tensor& {
    if (!storage) storage = workspace_tensor(call, dtype, shape_of(y));
    return *storage;
  };

  Tensor result = inputs[0];
  if (result.dtype != dtype) {
    copy_tensor(result, accumulator(), call);
    result = accumulator();
  }
  if (coefficient(0) != 1.0) {
    run_operator(ACLNN(Muls), call, result, Scalar::of(coefficient(0)), accumulator());
    result = accumulator();
  }
  for (size_t i = 1; i < inputs.size(); ++i) {
    const Tensor& target = i + 1 == inputs.size() && !averages ? y : accumulator();
    combine(effective_op(dtype, op.reduce), result, inputs[i], target, call, coefficient(i));
    result = target;
  }
  if (averages) {
    const auto count = static_cast<double>(inputs.size());
    divide(result, op.scalar_count != 0 ? op.scalars[0] : count, y, call);
  } else if (inputs.size() == 1) {
    copy_tensor(result, y, call);
  }
}

}  // namespace anynpu::ascend
