// Elementwise operators: in libopapi.so in CANN 8, libopapi_math.so in CANN 9.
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
                       arithmetic(Reduce::kSum, number(alpha).value()));
  });
}
SIM_ACLNN_LAUNCH(Add)

int aclnnMulsGetWorkspaceSize(const void* self, const void* other, void* out, uint64_t* bytes,
                              void** executor) {
  return plan("Muls", bytes, executor, [&] {
    require(!is_integer(view(self).type), "the simulator scales only floating types");
    return elementwise(view(self), view(self), view(out),
                       [factor = tensor_of(number(other))](auto& a, auto&, auto& result) {
                         const Type wide = promoted(a.type, Type::kFloat32);
                         binary({.op = Reduce::kProduct}, a, converted(factor, wide, {1}), result);
                       });
  });
}
SIM_ACLNN_LAUNCH(Muls)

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
