// The MX matmul of the Ascend 950.
#include <array>

#include "plugins/ascend/kernels/kernels.h"

namespace anynpu::ascend {
namespace {

constexpr int64_t kBlock = 32;
// Values that share a scale along M, N and K, in 16 bits each.
constexpr int64_t kGroupSize = (int64_t{1} << 32) | (int64_t{1} << 16) | kBlock;

// aclnn takes scales as [rows, ceil(blocks / 2), 2]. That is our [rows, blocks] if the number of
// blocks is even; otherwise each row needs one more byte.
Tensor paired_scales(const Tensor& scales, const anynpu_call& call) {
  const int64_t rows = scales.shape[0];
  const int64_t blocks = scales.shape[1];
  const std::array<int64_t, 3> shape{rows, ceil_div(blocks, 2), 2};
  if (blocks % 2 == 0) return contiguous_tensor(scales.data, scales.dtype, shape);
  const Tensor paired = workspace_tensor(call, scales.dtype, shape);
  clear_tensor(paired, call);
  const Tensor padded = contiguous_tensor(paired.data, scales.dtype, {rows, blocks + 1});
  copy_tensor(scales, slice(padded, 1, 0, blocks), call);
  return paired;
}

}  // namespace

// Other chips export the operator too, for other types.
bool supports_mx_matmul(const Op& op) {
  const Tensor& a = op.inputs[0];
  return cann().chip.mx && cann().opapi.aclnnQuantMatmulV5 && a.dtype == op.inputs[2].dtype &&
         a.shape[1] != 0 && op.outputs[0].dtype != ANYNPU_FLOAT64;
}

void run_mx_matmul(const Op& op, const anynpu_call& call) {
  run_operator(ACLNN(QuantMatmulV5), call, op.inputs[0], op.inputs[2],
               paired_scales(op.inputs[1], call), paired_scales(op.inputs[3], call),
               /*yScale=*/nullptr, /*x1Offset=*/nullptr, /*x2Offset=*/nullptr,
               /*yOffset=*/nullptr, bias_of(op), /*transposeX1=*/false, /*transposeX2=*/true,
               kGroupSize, op.outputs[0]);
}

}  // namespace anynpu::ascend
