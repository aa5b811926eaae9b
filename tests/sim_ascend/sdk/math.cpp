// Elementwise operators: in libopapi.so in CANN 8, libopapi_math.so in CANN 9.
#include <cmath>
#include <cstring>
#include <functional>

#include "sim_ascend/sdk/aclnn.h"

namespace sim::cann {
namespace {

// Computes into a contiguous tensor of the operands' common type.
using Kernel = std::function<void(const Tensor& a, const Tensor& b, const Tensor& result)>;

Type promoted(Type a, Type b) {
  if (a == b) return a;
  require(!is_integer(a) && !is_integer(b), "the simulator promotes only floating types");
  return a == Type::kFloat64 || b == Type::kFloat64 ? Type::kFloat64 : Type::kFloat32;
}

Tensor converted(const Tensor& tensor, Type type, const Dims& shape) {
  Tensor result = Tensor::scratch(type, shape);
  copy(tensor, result);
  return result;
}

Tensor tensor_of(const Number& value) {
  Tensor tensor = Tensor::scratch(value.type, {1});
  std::memcpy(tensor.buffer.data, value.bytes.data(), bytes_of(value.type));
  return tensor;
}

// The result is rounded to the common type, and only then converted to the output's.
Launch elementwise(const View& a, const View& b, const View& out, const Kernel& kernel) {
  for (const Type type : {a.type, b.type, out.type}) require_general(type);
  require(broadcast_shape(a.shape, b.shape) == out.shape, "the output has the wrong shape");
  const Type type = promoted(a.type, b.type);
  require(is_integer(type) || !is_integer(out.type), "a float can't be cast to the output's type");
  return [=](AclStream& stream) {
    const Tensor x = a.tensor();
    const Tensor y = b.tensor();
    const Tensor z = out.tensor();
    require_safe_output(z, x, true);
    require_safe_output(z, y, true);
    stream.enqueue([=] {
      if (z.type == type && out.is_contiguous()) return kernel(x, y, z);
      const Tensor result = Tensor::scratch(type, z.shape);
      kernel(x, y, result);
      copy(result, z);
    });
  };
}

Kernel arithmetic(Reduce op, double beta = 1) {
  const Binary how{.op = op, .beta = beta, .propagate_nan = chip() != Chip::k910};
  return [how](const Tensor& a, const Tensor& b, const Tensor& out) { binary(how, a, b, out); };
}

template <typename Op>
Kernel bitwise(const void* self) {
  require(is_integer(view(self).type), "expected integers or bool");
  return [](const Tensor& a, const Tensor& b, const Tensor& out) {
    const Tensor x = converted(a, out.type, out.shape);
    const Tensor y = converted(b, out.type, out.shape);
    std::transform(x.buffer.data, x.buffer.data + x.buffer.size, y.buffer.data, out.buffer.data,
                   Op());
  };
}

Kernel division(const void* self) {
  require(!is_integer(view(self).type), "the simulator divides only floating types");
  return [](const Tensor& a, const Tensor& b, const Tensor& out) {
    std::vector<double> values = read(a.broadcast_to(out.shape));
    std::ranges::transform(values, read(b.broadcast_to(out.shape)), values.begin(), std::divides());
    write(values, out);
  };
}

// Only the 950 keeps the scalar of a float16 product in float32.
Type type_of_factor(Type tensor) {
  return tensor == Type::kFloat16 && chip() != Chip::k950 ? tensor
                                                          : promoted(tensor, Type::kFloat32);
}

// Before the 950, alpha is compared with 1 as a float32, even beside float64 tensors.
double effective_alpha(double alpha) {
  return chip() != Chip::k950 && static_cast<float>(alpha) == 1 ? 1 : alpha;
}

// The cast to 8 bits does not saturate, and the one to 4 bits rounds to bfloat16 first.
void cast_to_mx_element(const Tensor& from, const Tensor& to) {
  if (to.type == Type::kFloat4E2M1) return copy(converted(from, Type::kBFloat16, from.shape), to);
  std::vector<double> values = read(from);
  std::ranges::replace_if(values, [](double value) { return std::abs(value) > 464; }, NAN);
  write(values, to);
}

// For the operators that compute `out` from all of one input.
Launch unary(const View& in, const View& out, void (*kernel)(const Tensor&, const Tensor&)) {
  require(in.is_contiguous() && out.is_contiguous(), "the simulator takes no strides here");
  return [=](AclStream& stream) {
    require_safe_output(out.tensor(), in.tensor(), false);
    stream.enqueue([kernel, x = in.tensor(), y = out.tensor()] { kernel(x, y); });
  };
}

void row_maxima(const Tensor& matrix, const Tensor& maxima) {
  const std::vector<double> values = read(matrix);
  std::vector<double> result;
  for (auto row = values.begin(); row != values.end(); row += matrix.shape[1]) {
    result.push_back(*std::max_element(row, row + matrix.shape[1]));
  }
  write(result, maxima);
}

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses)
#define SIM_ACLNN_BINARY(op, kernel)                                                               \
  int aclnn##op##GetWorkspaceSize(const void* self, const void* other, void* out, uint64_t* bytes, \
                                  void** executor) {                                               \
    return plan(#op, bytes, executor,                                                              \
                [&] { return elementwise(view(self), view(other), view(out), kernel); });          \
  }                                                                                                \
  SIM_ACLNN_LAUNCH(op)
// NOLINTEND(bugprone-macro-parentheses)

extern "C" {

SIM_ACLNN_BINARY(Mul, arithmetic(Reduce::kProduct))
SIM_ACLNN_BINARY(Maximum, arithmetic(Reduce::kMax))
SIM_ACLNN_BINARY(Minimum, arithmetic(Reduce::kMin))
SIM_ACLNN_BINARY(Div, division(self))
SIM_ACLNN_BINARY(BitwiseAndTensor, bitwise<std::bit_and<>>(self))
SIM_ACLNN_BINARY(BitwiseOrTensor, bitwise<std::bit_or<>>(self))
SIM_ACLNN_BINARY(BitwiseXorTensor, bitwise<std::bit_xor<>>(self))

int aclnnAddGetWorkspaceSize(const void* self, const void* other, const void* alpha, void* out,
                             uint64_t* bytes, void** executor) {
  return plan("Add", bytes, executor, [&] {
    require(is_integer(number(alpha).type) || !is_integer(view(self).type),
            "alpha can't be cast to the inputs' type");
    return elementwise(view(self), view(other), view(out),
                       arithmetic(Reduce::kSum, effective_alpha(number(alpha).value())));
  });
}
SIM_ACLNN_LAUNCH(Add)

int aclnnMulsGetWorkspaceSize(const void* self, const void* other, void* out, uint64_t* bytes,
                              void** executor) {
  return plan("Muls", bytes, executor, [&] {
    require(!is_integer(view(self).type), "the simulator scales only floating types");
    return elementwise(view(self), view(self), view(out),
                       [factor = tensor_of(number(other))](auto& a, auto&, auto& result) {
                         const Type type = type_of_factor(a.type);
                         binary({.op = Reduce::kProduct}, a, converted(factor, type, {1}), result);
                       });
  });
}
SIM_ACLNN_LAUNCH(Muls)

int aclnnAmaxGetWorkspaceSize(const void* self, const void* dims, bool keep_dim, void* out,
                              uint64_t* bytes, void** executor) {
  return plan("Amax", bytes, executor, [&] {
    const View x = view(self);
    require(x.type == Type::kInt32 && x.shape.size() == 2 && int_array(dims) == Dims{1} && keep_dim,
            "the simulator reduces only the rows of an int32 matrix, and keeps the dim");
    require(view(out).type == x.type && view(out).shape == Dims{x.shape[0], 1},
            "the output does not fit");
    return unary(x, view(out), row_maxima);
  });
}
SIM_ACLNN_LAUNCH(Amax)

int aclnnCastGetWorkspaceSize(const void* self, int type, void* out, uint64_t* bytes,
                              void** executor) {
  return plan("Cast", bytes, executor, [&] {
    const View to = view(out);
    require(view(self).type == Type::kFloat32 &&
                is_among(to.type, {Type::kFloat4E2M1, Type::kFloat8E4M3}),
            "the simulator casts only float32 to the MX elements");
    require(chip() == Chip::k950, "only the 950 has these types", Fault::kUnsupported);
    require(to.type == acl_type(type) && to.shape == view(self).shape, "the output does not fit");
    return unary(view(self), to, cast_to_mx_element);
  });
}
SIM_ACLNN_LAUNCH(Cast)

int aclnnInplaceCopyGetWorkspaceSize(void* self, const void* source, uint64_t* bytes,
                                     void** executor) {
  return plan("InplaceCopy", bytes, executor, [&]() -> Launch {
    const View to = view(self);
    const View from = view(source);
    require_general(to.type);
    require_general(from.type);
    require(!to.shape.empty() && broadcast_shape(from.shape, to.shape) == to.shape,
            "the source does not broadcast to a target of 1 to 8 dims");
    // Hardware is exact only for small values here, which the simulator does not look at.
    require(to.type == from.type || from.type == Type::kBool ||
                !is_among(to.type, {Type::kInt8, Type::kUInt8}),
            "a cast to 8 bits would not be exact");
    return [=](AclStream& stream) {
      require_safe_output(to.tensor(), from.tensor(), true);
      stream.enqueue([x = from.tensor(), y = to.tensor()] { copy(x, y); });
    };
  });
}
SIM_ACLNN_LAUNCH(InplaceCopy)

int aclnnInplaceFillScalarGetWorkspaceSize(void* self, const void* value, uint64_t* bytes,
                                           void** executor) {
  return plan("InplaceFillScalar", bytes, executor, [&]() -> Launch {
    const View to = view(self);
    require_general(to.type);
    return [to, element = tensor_of(number(value))](AclStream& stream) {
      require_safe_output(to.tensor(), element, false);
      stream.enqueue([element, y = to.tensor()] { copy(element, y); });
    };
  });
}
SIM_ACLNN_LAUNCH(InplaceFillScalar)

}  // extern "C"
}  // namespace sim::cann
