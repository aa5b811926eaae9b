// The kernels behind torch.nn.functional.rms_norm. What the plugin declines is computed from ATen's
// simpler ops.
#include <ATen/TensorOperators.h>
#include <ATen/ops/_fused_rms_norm_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/empty.h>

#include <limits>

#include "anynpu/ops.h"
#include "bridge.h"
#include "device/kernels.h"

namespace anynpu::torch_ext::device {
namespace {

using Pair = std::tuple<at::Tensor, at::Tensor>;

// The input as a matrix with one row for each norm.
struct Rows {
  Rows(const at::Tensor& input, at::IntArrayRef normalized, const std::optional<at::Tensor>& given)
      : axis(input.dim() - static_cast<int64_t>(normalized.size())) {
    const bool has_weight = given && given->defined();
    TORCH_CHECK(!normalized.empty() && axis >= 0 && input.sizes().slice(axis) == normalized &&
                    (!has_weight || given->sizes() == normalized),
                "rms_norm: expected a weight of the shape ", normalized,
                " and an input that ends in it, but the input is ", input.sizes());
    count = c10::multiply_integers(input.sizes().slice(0, axis));
    x = input.reshape({count, c10::multiply_integers(normalized)});
    weight = has_weight ? given->flatten() : input.new_ones({x.size(1)});
  }

  int64_t axis;
  int64_t count = 0;
  at::Tensor x;
  at::Tensor weight;
};

// The op's two outputs, unless the plugin has no kernel for these tensors.
std::optional<Pair> run_on_plugin(anynpu_op_kind kind, const Rows& rows,
                                  std::vector<at::Tensor> inputs,
                                  std::span<const double> scalars = {}) {
  const at::Tensor& x = rows.x;
  const auto dtype = find_dtype(x.scalar_type());
  if (!dtype || !is_float(*dtype) || rows.weight.dtype() != x.dtype()) return std::nullopt;
  std::vector<Tensor> views;
  for (at::Tensor& input : inputs) {
    if (input.device() != x.device() || is_lazy(input)) return std::nullopt;
    input = input.contiguous();
    views.push_back(view_of(input));
  }
  return translate_errors([&]() -> std::optional<Pair> {
    std::vector<Tensor> outputs = infer_outputs(make_op(kind, views, {}, ANYNPU_SUM, scalars));
    const Op op = make_op(kind, views, outputs, ANYNPU_SUM, scalars);
    if (rows.count > 0 && !is_native(op, context_for(x.device()))) return std::nullopt;
    const auto allocate = [&](Tensor& view) {
      const at::Tensor tensor =
          at::empty({view.shape, view.shape + view.dims},
                    x.options().dtype(view.dtype == *dtype ? x.scalar_type() : at::kFloat));
      view.data = tensor.data_ptr();
      return tensor;
    };
    Pair results{allocate(outputs[0]), allocate(outputs[1])};
    run(op, context_for(x.device()));
    return results;
  });
}

Pair rms_norm(const at::Tensor& input, at::IntArrayRef normalized,
              const std::optional<at::Tensor>& weight, std::optional<double> eps) {
  const Rows rows(input, normalized, weight);
  const double epsilon =
      eps.value_or(input.scalar_type() == at::kDouble ? std::numeric_limits<double>::epsilon()
                                                      : std::numeric_limits<float>::epsilon());
  const auto results =
      run_on_plugin(ANYNPU_OP_RMS_NORM, rows, {rows.x, rows.weight}, {&epsilon, 1});
  if (!results) {
    return at::compositeimplicitautograd::_fused_rms_norm(input, normalized, weight, eps);
  }
  at::DimVector kept(input.sizes());
  std::fill(kept.begin() + rows.axis, kept.end(), 1);
  return {std::get<0>(*results).view(input.sizes()), std::get<1>(*results).view(kept)};
}

Pair backward_by_aten(const at::Tensor& grad, const Rows& rows, const at::Tensor& rstd) {
  const at::Tensor normed = rows.x * rstd;
  const at::Tensor weighted = grad.to(rstd.dtype()) * rows.weight;
  return {((weighted - normed * (weighted * normed).mean(1, true)) * rstd).to(rows.x.dtype()),
          (grad * normed).sum(0).to(rows.weight.dtype())};
}

Pair rms_norm_backward(const at::Tensor& grad_out, const at::Tensor& input,
                       at::IntArrayRef normalized, const at::Tensor& saved_rstd,
                       const std::optional<at::Tensor>& weight, std::array<bool, 2> wanted) {
  const Rows rows(input, normalized, weight);
  const at::Tensor grad = grad_out.reshape(rows.x.sizes());
  const at::Tensor rstd = saved_rstd.reshape({rows.count, 1});
  const auto results =
      run_on_plugin(ANYNPU_OP_RMS_NORM_BACKWARD, rows, {grad, rows.x, rstd, rows.weight});
  const auto [grad_x, grad_weight] = results ? *results : backward_by_aten(grad, rows, rstd);
  return {wanted[0] ? grad_x.reshape(input.sizes()) : at::Tensor(),
          wanted[1] ? grad_weight.view(normalized) : at::Tensor()};
}

const CardBinding kNorms([](torch::Library& library) {
  library.impl("_fused_rms_norm", TORCH_FN(rms_norm));
  library.impl("_fused_rms_norm_backward", TORCH_FN(rms_norm_backward));
});

}  // namespace
}  // namespace anynpu::torch_ext::device
