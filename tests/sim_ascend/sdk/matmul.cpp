// Matrix products: in libopapi.so in CANN 8, libopapi_nn.so in CANN 9.
#include <cmath>
#include <limits>

#include "sim_ascend/sdk/aclnn.h"

namespace sim::cann {
namespace {

constexpr int8_t kKeepDtype = 0;
constexpr int8_t kForceHf32 = 3;

// Addmm takes a scalar that is within float32's epsilon of 0 or 1 for that number.
double snapped(const Number& scalar) {
  const auto value = static_cast<float>(scalar.value());
  for (const float whole : {0.0F, 1.0F}) {
    if (std::abs(value - whole) <= std::numeric_limits<float>::epsilon()) return whole;
  }
  return value;
}

Launch product(const View& a, const View& b, const std::optional<View>& bias, Matmul how,
               const View& out, int8_t cube) {
  require_general(a.type);
  require_general(out.type);
  require((is_half(a.type) || a.type == Type::kFloat32) && b.type == a.type &&
              (!bias || bias->type == a.type),
          "expected one type: float16, bfloat16 or float32");
  require(cube >= kKeepDtype && cube <= kForceHf32, "unknown cubeMathType");
  require(chip() != Chip::k910 || a.type != Type::kFloat32 || cube != kKeepDtype,
          "this chip can't multiply in float32");
  const size_t dims = a.shape.size();
  require(dims >= 2 && dims <= 6 && b.shape.size() == dims, "expected 2 to 6 dims");
  Dims shape = a.shape;
  shape.back() = b.shape.back();
  require(a.shape.back() == b.shape[dims - 2] && out.shape == shape && out.is_contiguous(),
          "the shapes do not fit, or the output has gaps");
  require(!bias || (dims == 2 && broadcast_shape(bias->shape, shape) == shape),
          "the bias does not fit a matrix");
  how.ten_bit_inputs = a.type == Type::kFloat32 && cube != kKeepDtype;

  return [=](AclStream& stream) mutable {
    const Tensor x = a.tensor();
    const Tensor w = b.tensor();
    const Tensor y = out.tensor();
    require_safe_output(y, x, false);
    require_safe_output(y, w, false);
    if (bias) how.addend = bias->tensor();
    stream.enqueue(
        [=] {
          // The product has the inputs' type, even if the output is wider.
          const Tensor result = y.type == x.type ? y : Tensor::scratch(x.type, y.shape);
          if (how.alpha != 1 && is_half(x.type)) {  // rounded before it is scaled
            matmul({}, x, w, result);
            binary({.op = Reduce::kSum, .alpha = how.alpha, .beta = how.beta}, result,
                   how.addend.value(), result);
          } else {
            matmul(how, x, w, result);
          }
          if (y.type != x.type) copy(result, y);
        },
        {.flops = matmul_flops(x, y)});
  };
}

}  // namespace

extern "C" {

int aclnnMatmulGetWorkspaceSize(const void* a, const void* b, void* out, int8_t cube,
                                uint64_t* bytes, void** executor) {
  return plan("Matmul", bytes, executor,
              [&] { return product(view(a), view(b), std::nullopt, {}, view(out), cube); });
}
SIM_ACLNN_LAUNCH(Matmul)

int aclnnAddmmGetWorkspaceSize(const void* bias, const void* a, const void* b, const void* beta,
                               const void* alpha, void* out, int8_t cube, uint64_t* bytes,
                               void** executor) {
  return plan("Addmm", bytes, executor, [&] {
    return product(view(a), view(b), view(bias),
                   {.alpha = snapped(number(alpha)), .beta = snapped(number(beta))}, view(out),
                   cube);
  });
}
SIM_ACLNN_LAUNCH(Addmm)

}  // extern "C"
}  // namespace sim::cann
