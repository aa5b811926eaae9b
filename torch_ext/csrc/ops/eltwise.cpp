// npu::eltwise: its kernel, which on meta tensors stops once it has the output, and its gradients.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_like.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <algorithm>
#include <numeric>

#include "anynpu/ops.h"
#include "bridge.h"
#include "ops/arguments.h"

namespace anynpu::torch_ext {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Coefficients = c10::ArrayRef<double>;

anynpu_reduce_op check_arguments(at::TensorList xs, std::string_view mode, Coefficients coeffs) {
  const Checks check("eltwise");
  const anynpu_reduce_op reduce = std::array{
      ANYNPU_SUM, ANYNPU_PRODUCT, ANYNPU_MAX}[check.choice("mode", mode, {"sum", "prod", "max"})];
  TORCH_CHECK_VALUE(!xs.empty(), "eltwise: xs is empty; expected at least one tensor");
  TORCH_CHECK_VALUE(coeffs.empty() || reduce == ANYNPU_SUM, "eltwise: got coeffs with mode '", mode,
                    "'; expected them only with 'sum'");
  TORCH_CHECK_VALUE(coeffs.empty() || coeffs.size() == xs.size(), "eltwise: coeffs has ",
                    coeffs.size(), " values; expected ", xs.size(), ", one for each of xs");
  const Argument first{"xs[0]", xs[0]};
  check.dtype(first, {at::kFloat, at::kBFloat16, at::kHalf, at::kDouble});
  for (size_t i = 1; i < xs.size(); ++i) {
    const std::string name = "xs[" + std::to_string(i) + "]";
    check.same_device({name, xs[i]}, first);
    check.same_dtype({name, xs[i]}, first);
    check.shape({name, xs[i]}, xs[0].sym_sizes(), "to match xs[0]");
  }
  return reduce;
}

// A view of the tensor with its dims in the order in which the dense tensor `y` stores them.
Tensor view_in_order_of(const at::Tensor& y, const at::Tensor& tensor) {
  std::array<int, ANYNPU_MAX_DIMS> dims{};
  const auto order = std::span(dims).first(y.dim());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater(), [&](int d) { return y.strides()[d]; });
  Tensor view = view_of(tensor);
  for (size_t d = 0; d < order.size(); ++d) {
    view.shape[d] = tensor.sizes()[order[d]];
    view.strides[d] = tensor.strides()[order[d]];
  }
  return view;
}

at::Tensor eltwise(at::TensorList xs, std::string_view mode, Coefficients coeffs) {
  const anynpu_reduce_op reduce = check_arguments(xs, mode, coeffs);
  const at::Tensor& first = xs[0];
  // Like torch's own ops, keep a layout such as channels-last.
  at::Tensor y = !first.is_meta() && first.is_contiguous()
                     ? empty_output(first.sym_sizes(), first.scalar_type(), first.device())
                     : at::empty_like(first);
  if (y.is_meta()) return y;

  const auto is_like_y = [&](const at::Tensor& x) { return x.strides() == y.strides(); };
  const bool is_flat = y.dim() > ANYNPU_MAX_DIMS || std::ranges::all_of(xs, is_like_y);
  std::vector<at::Tensor> copies;
  const auto view = [&](const at::Tensor& x) {
    if (!is_flat) return view_in_order_of(y, x);
    const at::Tensor& dense = is_like_y(x) ? x : copies.emplace_back(at::empty_like(y).copy_(x));
    return contiguous_tensor(data_of(dense), to_dtype(y.scalar_type()), {y.numel()});
  };
  c10::SmallVector<Tensor, 8> inputs;
  for (const at::Tensor& x : xs) inputs.push_back(view(x));
  const Tensor output = view(y);
  translate_errors([&] {
    run(make_op(ANYNPU_OP_ELTWISE, inputs, {&output, 1}, reduce, coeffs), context_for(y.device()));
  });
  return y;
}

at::Tensor dispatch(at::TensorList xs, std::string_view mode, Coefficients coeffs = {}) {
  static const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow("npu::eltwise", "").typed<decltype(eltwise)>();
  return op.call(xs, mode, coeffs);
}

// For each input that needs it, `grad` times all the others. Dividing would fail on zeros.
variable_list product_gradients(AutogradContext* context, const at::Tensor& grad,
                                const variable_list& xs) {
  constexpr size_t kFewInputs = 8;
  variable_list grads(xs.size());
  if (xs.size() <= kFewInputs) {
    for (size_t i = 0; i < xs.size(); ++i) {
      variable_list factors = xs;
      factors[i] = grad;
      if (context->needs_input_grad(i)) grads[i] = dispatch(factors, "prod");
    }
    return grads;
  }
  // Running products from both ends keep the work linear.
  grads[0] = grad.to(c10::promoteTypes(grad.scalar_type(), at::kFloat));
  for (size_t i = 1; i < xs.size(); ++i) grads[i] = grads[i - 1].mul(xs[i - 1]);
  at::Tensor later = xs.back().to(grads[0].scalar_type());
  for (size_t i = xs.size() - 1; i-- > 0; later = later.mul(xs[i])) grads[i] = grads[i].mul(later);
  return grads;
}

// Inputs that tie share the gradient evenly, as in torch.amax.
variable_list maximum_gradients(AutogradContext* context, const at::Tensor& grad,
                                const variable_list& xs, const at::Tensor& y) {
  variable_list grads;
  for (const at::Tensor& x : xs) grads.push_back(x.eq(y));
  at::Tensor ties = grads[0].to(at::kInt);
  for (size_t i = 1; i < xs.size(); ++i) ties.add_(grads[i]);
  const at::Tensor share = grad.div(ties);
  for (size_t i = 0; i < xs.size(); ++i) {
    grads[i] = context->needs_input_grad(i) ? share.mul(grads[i]) : at::Tensor();
  }
  return grads;
}

struct Eltwise : torch::autograd::Function<Eltwise> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext* context, at::TensorList xs, std::string_view mode,
                            Coefficients coeffs) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    at::Tensor y = dispatch(xs, mode, coeffs);
    variable_list saved;
    if (mode != "sum") saved = xs.vec();
    if (mode == "max") saved.push_back(y);
    context->save_for_backward(std::move(saved));
    context->saved_data["mode"] = std::string(mode);
    context->saved_data["coeffs"] =
        coeffs.empty() ? std::vector<double>(xs.size(), 1) : coeffs.vec();
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& output_grads) {
    const at::Tensor& grad = output_grads[0];
    const std::string& mode = context->saved_data["mode"].toStringRef();
    variable_list saved = context->get_saved_variables();
    variable_list grads;
    if (mode == "prod") {
      grads = product_gradients(context, grad, saved);
    } else if (mode == "max") {
      const at::Tensor y = saved.back();
      saved.pop_back();
      grads = maximum_gradients(context, grad, saved, y);
    } else {
      for (const double coeff : context->saved_data["coeffs"].toDoubleVector()) {
        const bool scales = coeff != 1 && context->needs_input_grad(grads.size());
        grads.push_back(scales ? dispatch(grad, "sum", coeff) : grad);
      }
    }
    grads.resize(grads.size() + 2);  // for mode and coeffs
    return grads;
  }
};

at::Tensor record(at::TensorList xs, std::string_view mode, Coefficients coeffs) {
  const auto is_differentiated = [](const at::Tensor& x) {
    return (x.requires_grad() && at::GradMode::is_enabled()) || x._fw_grad(/*level=*/0).defined();
  };
  if (std::ranges::any_of(xs, is_differentiated)) return Eltwise::apply(xs, mode, coeffs);
  const at::AutoDispatchBelowADInplaceOrView guard;
  return dispatch(xs, mode, coeffs);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(npu, library) {
  library.def("eltwise(Tensor[] xs, str mode=\"sum\", float[] coeffs=[]) -> Tensor",
              {at::Tag::pt2_compliant_tag});
  // With an empty list there is no device to dispatch on; only a composite kernel gets that call.
  library.impl("eltwise", torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, &eltwise));
  library.impl("eltwise", torch::dispatch(c10::DispatchKey::Autograd, &record));
}

}  // namespace anynpu::torch_ext
