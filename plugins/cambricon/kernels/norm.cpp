// RMS_NORM and its backward. CNNL does not document whether its saved statistic is the root mean
// square or the inverse. Its callers take it for the inverse, and the known answers prove that.
#include "plugins/cambricon/kernels/kernels.h"

namespace anynpu::cambricon {
namespace {

constexpr int kFirstNormalisedDim = 1;

using NormDescriptor =
    SdkHandle<cnnlNormDescriptor_t, &Cnnl::cnnlCreateNormDesc, &Cnnl::cnnlDestroyNormDesc>;

// The newer calls take a descriptor of options, of which the defaults serve.
bool has_newer_calls() {
  const Neuware& sdk = neuware();
  return sdk.cnnlRmsNormForward_v2 && sdk.cnnlRmsNormBackward_v2 && sdk.cnnlCreateNormDesc;
}

Tensor flattened(const Tensor& rstd) {
  return contiguous_tensor(rstd.data, rstd.dtype, {rstd.shape[0]});
}

}  // namespace

bool supports_rms_norm(const Op& op) {
  return is_real(op.inputs[0].dtype) && element_count(op.inputs[0]) > 0 &&
         (has_newer_calls() || (neuware().cnnlRmsNormForward && neuware().cnnlRmsNormBackward));
}

void run_rms_norm(const Op& op, const anynpu_call& lent) {
  const CnnlLaunch launch(lent);
  const auto& [x, weight] = std::tie(op.inputs[0], op.inputs[1]);
  const auto& [y, rstd] = std::tie(op.outputs[0], op.outputs[1]);
  const Descriptor rows(x);
  const Descriptor row(weight);
  const Descriptor saved(flattened(rstd));
  const auto eps = static_cast<float>(op.scalars[0]);
  const auto [scratch, bytes] = launch.workspace(&Cnnl::cnnlGetRmsNormOpWorkspaceSize,
                                                 launch.handle, kFirstNormalisedDim, rows.get());
  if (!has_newer_calls()) {
    return call(&Cnnl::cnnlRmsNormForward, launch.handle, kFirstNormalisedDim, rows.get(), x.data,
                row.get(), weight.data, /*bias=*/nullptr, eps, scratch, bytes, rows.get(), y.data,
                saved.get(), rstd.data);
  }
  call(&Cnnl::cnnlRmsNormForward_v2, launch.handle, kFirstNormalisedDim, eps,
       NormDescriptor().get(), rows.get(), x.data, row.get(), weight.data, /*bias=*/nullptr,
       scratch, bytes, rows.get(), y.data, saved.get(), rstd.data);
}

void run_rms_norm_backward(const Op& op, const anynpu_call& lent) {
  const CnnlLaunch launch(lent);
  const auto& [grad, x, rstd, weight] =
      std::tie(op.inputs[0], op.inputs[1], op.inputs[2], op.inputs[3]);
  const Descriptor rows(x);
  const Descriptor row(weight);
  const Descriptor saved(flattened(rstd));
  const auto [scratch, bytes] = launch.workspace(&Cnnl::cnnlGetRmsNormBackwardWorkspaceSize,
                                                 launch.handle, rows.get(), kFirstNormalisedDim);
  const auto backward = [&](auto function, auto... options) {
    call(function, launch.handle, kFirstNormalisedDim, options..., rows.get(), x.data, rows.get(),
         grad.data, row.get(), weight.data, saved.get(), rstd.data, scratch, bytes, rows.get(),
         op.outputs[0].data, row.get(), op.outputs[1].data, /*grad_bias=*/nullptr);
  };
  if (!has_newer_calls()) return backward(&Cnnl::cnnlRmsNormBackward);
  backward(&Cnnl::cnnlRmsNormBackward_v2, NormDescriptor().get());
}

}  // namespace anynpu::cambricon
