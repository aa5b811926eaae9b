// The MX matmul, which came with CANN 9: in libopapi_nn.so.
#include "sim_ascend/sdk/aclnn.h"

namespace sim::cann {
namespace {

constexpr int64_t kBlock = 32;
constexpr int64_t kMxGroupSize = 4295032864;

int64_t pairs_in(int64_t k) { return (k + 63) / 64; }

void require_mx_operand(const View& data, const View& scale, bool k_is_last) {
  require(chip() == Chip::k950, "only the 950 has MX", Fault::kUnsupported);
  require(is_among(data.type, {Type::kFloat4E2M1, Type::kFloat8E4M3, Type::kFloat8E5M2}) &&
              scale.type == Type::kFloat8E8M0,
          "expected 4-bit or 8-bit floats with E8M0 scales");
  require(data.shape.size() == 2 && count_of(data.shape) != 0 && data.is_contiguous() &&
              scale.is_contiguous(),
          "expected contiguous matrices that are not empty");
  require(data.type != Type::kFloat4E2M1 || data.shape[1] % 2 == 0, "the inner axis is odd");
  const Dims expected = k_is_last ? Dims{data.shape[0], pairs_in(data.shape[1]), 2}
                                  : Dims{pairs_in(data.shape[0]), data.shape[1], 2};
  require(scale.shape == expected, "the scales have the wrong shape");
}

// As [rows, k], in double so that no scale overflows.
Tensor dequantised(const Tensor& data, const Tensor& scale, bool k_is_last) {
  const Tensor matrix = k_is_last ? data : data.transposed();
  const int64_t rows = matrix.shape[0];
  const int64_t k = matrix.shape[1];
  std::vector<double> values = read(matrix);
  const std::vector<double> scales = read(scale);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < k; ++i) {
      const int64_t pair = k_is_last ? (row * pairs_in(k)) + (i / 64) : (i / 64 * rows) + row;
      values[(row * k) + i] *= scales[(2 * pair) + (i / kBlock % 2)];
    }
  }
  Tensor result = Tensor::scratch(Type::kFloat64, matrix.shape);
  write(values, result);
  return result;
}

void require_plain_float(Type type) {
  require(is_half(type) || type == Type::kFloat32, "expected float16, bfloat16 or float32");
}

}  // namespace

extern "C" {

int aclnnQuantMatmulV5GetWorkspaceSize(const void* x1, const void* x2, const void* x1_scale,
                                       const void* x2_scale, const void* y_scale,
                                       const void* x1_offset, const void* x2_offset,
                                       const void* y_offset, const void* bias_handle,
                                       bool transpose_x1, bool transpose_x2, int64_t group_size,
                                       void* out, uint64_t* bytes, void** executor) {
  return plan("QuantMatmulV5", bytes, executor, [&]() -> Launch {
    const std::array operands{view(x1), view(x1_scale), view(x2), view(x2_scale), view(out)};
    const auto& [a, a_scale, b, b_scale, y] = operands;
    const auto bias = optional_view(bias_handle);
    require_mx_operand(a, a_scale, !transpose_x1);
    require_mx_operand(b, b_scale, transpose_x2);
    require((a.type == Type::kFloat4E2M1) == (b.type == Type::kFloat4E2M1), "the widths differ");
    require(!y_scale && !x1_offset && !x2_offset && !y_offset && group_size == kMxGroupSize,
            "MX takes no offsets or output scale, and groups of 1 x 1 x 32");
    const int64_t k = a.shape[transpose_x1 ? 0 : 1];
    const Dims shape{a.shape[transpose_x1 ? 1 : 0], b.shape[transpose_x2 ? 0 : 1]};
    require(k > 2 && k == b.shape[transpose_x2 ? 1 : 0] && y.shape == shape && y.is_contiguous(),
            "the shapes do not fit");
    require(!bias || (bias->type == Type::kFloat32 && bias->shape == Dims{shape[1]}),
            "the bias must be float32 [n]");
    require_plain_float(y.type);
    return [=](AclStream& stream) {
      std::array<Tensor, 5> t;
      std::ranges::transform(operands, t.begin(), &View::tensor);
      const Matmul how{.addend = bias ? std::optional(bias->tensor()) : std::nullopt};
      stream.enqueue([=] {
        matmul(how, dequantised(t[0], t[1], !transpose_x1),
               dequantised(t[2], t[3], transpose_x2).transposed(), t[4]);
      });
    };
  });
}
SIM_ACLNN_LAUNCH(QuantMatmulV5)

}  // extern "C"
}  // namespace sim::cann
