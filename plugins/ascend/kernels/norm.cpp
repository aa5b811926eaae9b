// RMS_NORM and its backward.
#include "plugins/ascend/kernels/kernels.h"

namespace anynpu::ascend {

bool supports_rms_norm(const Op& op) {
  const Tensor& rows = op.inputs[0];
  return cann().chip.family != k910.family && cann().opapi.aclnnRmsNorm &&
         cann().opapi.aclnnRmsNormGrad && rows.dtype != ANYNPU_FLOAT64 && element_count(rows) > 0;
}

void run_rms_norm(const Op& op, const anynpu_call& call) {
  run_operator(ACLNN(RmsNorm), call, op.inputs[0], op.inputs[1], op.scalars[0], op.outputs[0],
               op.outputs[1]);
}

// aclnn gives the weight's gradient in float32 only.
void run_rms_norm_backward(const Op& op, const anynpu_call& call) {
  const Tensor& grad_weight = op.outputs[1];
  const Tensor wide = grad_weight.dtype == ANYNPU_FLOAT32
                          ? grad_weight
                          : workspace_tensor(call, ANYNPU_FLOAT32, shape_of(grad_weight));
  run_operator(ACLNN(RmsNormGrad), call, op.inputs[0], op.inputs[1], op.inputs[2], op.inputs[3],
               op.outputs[0], wide);
  copy_tensor(wide, grad_weight, call);
}

}  // namespace anynpu::ascend
