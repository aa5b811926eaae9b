// Gradients of the matmul ops: those of the unsharded model. Every step of a backward pass is a
// dispatcher call, so compilers can trace it.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "backend/named_group.h"
#include "bridge.h"
#include "ops/arguments.h"
#include "ops/matmul.h"

namespace anynpu::torch_ext {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

c10::OperatorHandle find_op(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
}

struct MatmulOptions {
  anynpu_op_kind kind = ANYNPU_OP_MATMUL;
  std::string_view group;
  std::string_view reduce_op = "sum";
  int64_t chunks = 0;
};

struct MatmulResult {
  at::Tensor y;
  at::Tensor gathered;  // from all_gather_matmul only
};

MatmulResult call(const at::Tensor& x, const at::Tensor& weight, const Bias& bias,
                  const MatmulOptions& options = {}) {
  static const auto local = find_op("anynpu::matmul").typed<LocalMatmul>();
  static const auto all_reduce = find_op("npu::matmul_all_reduce").typed<ReducingMatmul>();
  static const auto scatter = find_op("npu::matmul_reduce_scatter").typed<ReducingMatmul>();
  static const auto gather = find_op("npu::all_gather_matmul").typed<GatheringMatmul>();
  const at::AutoDispatchBelowADInplaceOrView guard;
  const auto& [kind, group, reduce_op, chunks] = options;
  if (kind == ANYNPU_OP_MATMUL) return {local.call(x, weight, bias)};
  if (kind == ANYNPU_OP_ALL_GATHER_MATMUL) {
    auto [y, gathered] = gather.call(x, weight, bias, group, chunks);
    return {std::move(y), std::move(gathered)};
  }
  const auto& op = kind == ANYNPU_OP_MATMUL_ALL_REDUCE ? all_reduce : scatter;
  return {op.call(x, weight, bias, group, reduce_op, chunks)};
}

at::Tensor product(const at::Tensor& x, const at::Tensor& weight) { return call(x, weight, {}).y; }

at::Tensor reduce_scatter(const at::Tensor& tensor, const std::string& group) {
  const GroupPlace place = place_in_group(group);
  const c10::IValue share = call_op("_c10d_functional::reduce_scatter_tensor",
                                    {tensor.contiguous(), "sum", place.size, place.name});
  return call_op("_c10d_functional::wait_tensor", {share}).toTensor();
}

// True for `linear.weight.t()`, whose gradient is stored without a copy if it has that layout too.
bool is_column_major(const at::Tensor& weight) {
  return TORCH_GUARD_OR_FALSE(weight.sym_stride(0).sym_eq(1));
}

struct Matmul : torch::autograd::Function<Matmul> {
  static constexpr bool is_traceable = true;

  static variable_list forward(AutogradContext* context, const at::Tensor& x,
                               const at::Tensor& weight, const Bias& bias,
                               const MatmulOptions& options) {
    const auto [y, gathered] = call(x, weight, bias, options);
    const bool gathers = gathered.defined();
    // matmul_reduce_scatter's backward always communicates, and takes the dtype from the weight.
    const bool keeps_weight = x.requires_grad() || options.kind == ANYNPU_OP_MATMUL_REDUCE_SCATTER;
    context->save_for_backward({weight.requires_grad() ? (gathers ? gathered : x) : at::Tensor(),
                                keeps_weight ? weight : at::Tensor()});
    context->set_materialize_grads(false);
    context->saved_data["kind"] = static_cast<int64_t>(options.kind);
    context->saved_data["group"] = std::string(options.group);
    context->saved_data["chunks"] = options.chunks;
    context->saved_data["ranks_averaged"] =
        options.reduce_op == "avg" ? place_in_group(std::string(options.group)).size : 1;
    context->saved_data["has_bias"] = bias && bias->defined();
    context->saved_data["column_major"] = is_column_major(weight);
    return gathers ? variable_list{y, gathered} : variable_list{y};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    auto& data = context->saved_data;
    const auto kind = static_cast<anynpu_op_kind>(data["kind"].toInt());
    TORCH_CHECK_NOT_IMPLEMENTED(!at::GradMode::is_enabled(), name_of(kind),
                                " has no second derivative; expected create_graph=False");
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& x = saved[0];
    const at::Tensor& weight = saved[1];
    const std::string& group = data["group"].toStringRef();
    const auto fused = [&](anynpu_op_kind other) {
      return MatmulOptions{.kind = other, .group = group, .chunks = data["chunks"].toInt()};
    };
    const bool needs_x = context->needs_input_grad(0);

    at::Tensor grad = grads[0];
    at::Tensor grad_x;
    if (grad.defined() && kind == ANYNPU_OP_MATMUL_REDUCE_SCATTER) {
      const at::Tensor columns = needs_x ? weight.t() : weight.t().narrow(1, 0, 0);
      auto [y, gathered] = call(grad, columns, {}, fused(ANYNPU_OP_ALL_GATHER_MATMUL));
      if (needs_x) grad_x = std::move(y);
      grad = std::move(gathered);
    } else if (grad.defined() && needs_x) {
      const bool gathers = kind == ANYNPU_OP_ALL_GATHER_MATMUL;
      grad_x = gathers ? call(grad, weight.t(), {}, fused(ANYNPU_OP_MATMUL_REDUCE_SCATTER)).y
                       : product(grad, weight.t());
    }
    if (needs_x && grads.size() > 1 && grads[1].defined()) {
      const at::Tensor share = reduce_scatter(grads[1], group);
      grad_x = grad_x.defined() ? grad_x.add_(share) : share;
    }

    at::Tensor grad_weight;
    at::Tensor grad_bias;
    if (grad.defined()) {
      const at::Tensor rows = as_rows(grad);
      if (context->needs_input_grad(1)) {
        grad_weight = data["column_major"].toBool() ? product(rows.t(), as_rows(x)).t()
                                                    : product(as_rows(x).t(), rows);
      }
      // As a product, the sum stays on the device whatever the plugin.
      if (data["has_bias"].toBool() && context->needs_input_grad(2)) {
        grad_bias = product(rows.new_ones_symint({rows.sym_size(0)}), rows);
      }
    }
    if (const int64_t ranks = data["ranks_averaged"].toInt(); ranks > 1) {
      if (grad_x.defined()) grad_x.div_(ranks);
      if (grad_weight.defined()) grad_weight.div_(ranks);
    }
    return {grad_x, grad_weight, grad_bias, {}};
  }
};

MatmulResult record(const at::Tensor& x, const at::Tensor& weight, const Bias& bias,
                    const MatmulOptions& options) {
  if (!is_differentiated(x) && !is_differentiated(weight) && !(bias && is_differentiated(*bias))) {
    return call(x, weight, bias, options);
  }
  const variable_list outputs = Matmul::apply(x, weight, bias, options);
  if (outputs.size() == 1) return {outputs[0]};
  return {outputs[0], x.requires_grad() ? outputs[1] : outputs[1].detach()};
}

at::Tensor matmul(const at::Tensor& x, const at::Tensor& weight, const Bias& bias) {
  return record(x, weight, bias, {}).y;
}

template <anynpu_op_kind Kind>
at::Tensor reducing_matmul(const at::Tensor& x, const at::Tensor& weight, const Bias& bias,
                           std::string_view group, std::string_view reduce_op, int64_t chunks) {
  return record(x, weight, bias, {Kind, group, reduce_op, chunks}).y;
}

std::tuple<at::Tensor, at::Tensor> all_gather_matmul(const at::Tensor& x, const at::Tensor& weight,
                                                     const Bias& bias, std::string_view group,
                                                     int64_t chunks) {
  auto [y, gathered] = record(x, weight, bias, {ANYNPU_OP_ALL_GATHER_MATMUL, group, "sum", chunks});
  return {std::move(y), std::move(gathered)};
}

}  // namespace

TORCH_LIBRARY_IMPL(anynpu, Autograd, library) { library.impl("matmul", &matmul); }

TORCH_LIBRARY_IMPL(npu, Autograd, library) {
  library.impl("matmul_all_reduce", &reducing_matmul<ANYNPU_OP_MATMUL_ALL_REDUCE>);
  library.impl("matmul_reduce_scatter", &reducing_matmul<ANYNPU_OP_MATMUL_REDUCE_SCATTER>);
  library.impl("all_gather_matmul", &all_gather_matmul);
}

}  // namespace anynpu::torch_ext
