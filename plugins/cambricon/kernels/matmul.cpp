#include "plugins/cambricon/kernels/kernels.h"

namespace anynpu::cambricon {
namespace {

using MatmulDescriptor = SdkHandle<cnnlMatMulDescriptor_t, &Cnnl::cnnlCreateMatMulDescriptor,
                                   &Cnnl::cnnlDestroyMatMulDescriptor>;
using MatmulAlgorithm =
    SdkHandle<cnnlMatMulAlgo_t, &Cnnl::cnnlCreateMatMulAlgo, &Cnnl::cnnlDestroyMatMulAlgo>;
using MatmulHeuristic =
    SdkHandle<cnnlMatMulHeuristicResult_t, &Cnnl::cnnlCreateMatMulHeuristicResult,
              &Cnnl::cnnlDestroyMatMulHeuristicResult>;

bool is_dense(const Tensor& matrix) {
  return is_contiguous(matrix) || is_contiguous(transposed(matrix));
}

}  // namespace

bool supports_matmul(const Op& op) {
  const Tensor& x = op.inputs[0];
  const Tensor* bias = bias_of(op);
  return is_real(x.dtype) && x.dims == 2 && x.shape[1] != 0 && is_dense(x) &&
         is_dense(op.inputs[1]) && (bias == nullptr || bias->dtype == op.outputs[0].dtype);
}

// The bias is spread over the output and comes in through beta, so the sum rounds once.
void run_matmul(const Op& op, const anynpu_call& lent) {
  const CnnlLaunch launch(lent);
  const Tensor& x = op.inputs[0];
  const Tensor& w = op.inputs[1];
  const Tensor& y = op.outputs[0];
  const auto alpha = float(scalar_of(op, 0));
  const auto beta = bias_of(op) != nullptr ? float(scalar_of(op, 1)) : 0.0F;
  if (beta != 0) copy_tensor(broadcast_to(*bias_of(op), shape_of(y)), y, launch);

  const MatmulDescriptor product;
  const auto set = [&](cnnlMatMulDescAttribute_t attribute, int32_t value) {
    call(&Cnnl::cnnlSetMatMulDescAttr, product.get(), attribute, &value, sizeof value);
  };
  set(CNNL_MATMUL_DESC_COMPUTE_TYPE, static_cast<int32_t>(CNNL_DTYPE_FLOAT));
  set(CNNL_MATMUL_ALLOW_TF32, 0);
  set(CNNL_MATMUL_DESC_TRANSA, is_contiguous(x) ? 0 : 1);
  set(CNNL_MATMUL_DESC_TRANSB, is_contiguous(w) ? 0 : 1);
  set(CNNL_MATMUL_USE_BETA, beta != 0 ? 1 : 0);
  const Descriptor left(is_contiguous(x) ? x : transposed(x));
  const Descriptor right(is_contiguous(w) ? w : transposed(w));
  const Descriptor result(y);

  const MatmulHeuristic heuristic;
  cnnlMatMulHeuristicResult_t best = heuristic.get();
  int found = 0;
  call(&Cnnl::cnnlGetMatMulAlgoHeuristic, launch.handle, product.get(), left.get(), right.get(),
       result.get(), result.get(), nullptr, 1, &best, &found);
  if (found == 0) {
    fail(ANYNPU_DEVICE_ERROR, "CNNL has no algorithm for {} @ {}", describe(x), describe(w));
  }
  const MatmulAlgorithm algorithm;
  const auto [scratch, bytes] =
      launch.workspace(&Cnnl::cnnlGetMatMulHeuristicResult, best, algorithm.get());
  call(&Cnnl::cnnlMatMul_v2, launch.handle, product.get(), algorithm.get(), &alpha, left.get(),
       x.data, right.get(), w.data, &beta, result.get(), y.data, scratch, bytes, result.get(),
       y.data);
}

}  // namespace anynpu::cambricon
