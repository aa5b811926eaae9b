#include "device/plugin_ops.h"

#include <ATen/Dispatch.h>
#include <ATen/Dispatch_v2.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/DeviceGuard.h>

#include <cmath>
#include <limits>
#include <map>

#include "anynpu/ops.h"
#include "bridge.h"
#include "device/memory.h"
#include "device/streams.h"
#include "device/transfer.h"

namespace anynpu::torch_ext::device {
namespace {

using Arguments = std::span<const c10::IValue>;
using Result = std::optional<Served>;

// Whether the tensor can join `model` in a plugin's op as it is.
bool matches(const at::Tensor& tensor, const at::Tensor& model) {
  return tensor.is_privateuseone() && tensor.device() == model.device() &&
         tensor.dtype() == model.dtype() && !is_lazy(tensor);
}

bool is_float_type(c10::ScalarType type) {
  return type == at::kFloat || type == at::kBFloat16 || type == at::kHalf || type == at::kDouble;
}

bool is_real(const at::Scalar& scalar) { return !scalar.isComplex() && !scalar.isBoolean(); }

// Whether a floating type holds the factor, give or take rounding. For the others, ATen's kernels
// decide what becomes zero, infinity or an error.
bool is_in_range(double factor, c10::ScalarType type) {
  if (!is_float_type(type)) return false;
  return factor == 0 ||
         AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, type, "range", [&] {
           using Limits = std::numeric_limits<scalar_t>;
           return std::abs(factor) >= static_cast<double>(Limits::denorm_min()) &&
                  std::abs(factor) <= static_cast<double>(Limits::max());
         });
}

// The same for the type in which ATen computes with the tensor: float32 for the half types.
bool can_scale(const at::Tensor& tensor, double factor) {
  return is_float_type(tensor.scalar_type()) &&
         is_in_range(factor, at::toOpMathType(tensor.scalar_type()));
}

// Skips the dispatcher.
at::Tensor empty_as(const at::Tensor& model, at::IntArrayRef shape) {
  const c10::DeviceGuard guard(model.device());
  return at::detail::empty_generic(shape, device_allocator(),
                                   c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                   model.scalar_type(), std::nullopt);
}

// Where the host shares the memory, ATen's kernel beats anything that core would compose.
Result launch(const Op& op, const at::Tensor& result, c10::Device device) {
  const Context context = context_for(device);
  if (host_memory() && !is_native_and_fast(op, context)) return std::nullopt;
  return Served{result, run(op, context)};
}

using Inputs = std::initializer_list<const at::Tensor*>;

// The tensors of an elementwise op, in one shape.
struct Operands {
  at::Tensor result;
  Tensor output;
  std::array<Tensor, 2> inputs;
};

// Makes each tensor one row if that is all it takes, which for small ops is twice as fast.
std::optional<Operands> line_up_flat(const at::Tensor& out, Inputs inputs) {
  const at::Tensor& model = out.defined() ? out : **inputs.begin();
  const bool is_plain = model.is_contiguous();
  if (model.numel() == 0 || !(is_plain || (out.defined() && out.is_non_overlapping_and_dense()))) {
    return std::nullopt;
  }
  for (const at::Tensor* input : inputs) {
    const bool is_alike = is_plain ? input->is_contiguous() : input->strides() == model.strides();
    if (!is_alike || input->sizes() != model.sizes()) return std::nullopt;
    if (out.defined() && !out.is_same(*input) && out.is_alias_of(*input)) return std::nullopt;
  }
  const auto row = [&](const at::Tensor& tensor, const void* data) {
    return contiguous_tensor(const_cast<void*>(data), to_dtype(tensor.scalar_type()),
                             {model.numel()});
  };
  Operands flat{.result = out.defined() ? out : empty_as(model, model.sizes())};
  flat.output = row(flat.result, flat.result.mutable_data_ptr());
  for (size_t i = 0; const at::Tensor* input : inputs) {
    flat.inputs.at(i++) = row(*input, input->const_data_ptr());
  }
  return flat;
}

// The iterator brings ATen's broadcasting, overlap checks, resizing and choice of strides.
std::optional<Operands> line_up(anynpu_op_kind kind, const at::Tensor& out, Inputs inputs) {
  if (auto flat = line_up_flat(out, inputs)) return flat;
  at::TensorIteratorConfig config;
  const bool computes = kind == ANYNPU_OP_ELTWISE;
  config.set_check_mem_overlap(kind != ANYNPU_OP_FILL).resize_outputs(computes);
  config.check_all_same_dtype(computes).check_all_same_device(computes);
  config.add_output(out);
  for (const at::Tensor* input : inputs) config.add_const_input(*input);
  const at::TensorIterator iterator = config.build();
  const int dims = iterator.ndim();
  if (iterator.numel() == 0 || dims > ANYNPU_MAX_DIMS) return std::nullopt;

  const auto view = [&](int operand) {
    Tensor t{.data = iterator.data_ptr(operand),
             .dtype = to_dtype(iterator.dtype(operand)),
             .dims = dims};
    for (int d = 0; d < dims; ++d) {
      t.shape[dims - 1 - d] = iterator.shape()[d];
      t.strides[dims - 1 - d] =
          iterator.strides(operand)[d] / static_cast<int64_t>(size_of(t.dtype));
    }
    return t;
  };
  Operands operands{.result = iterator.output(), .output = view(0)};
  for (int i = 0; i < iterator.ninputs(); ++i) operands.inputs.at(i) = view(i + 1);
  return operands;
}

// ---- Elementwise ----

Result fold(Inputs inputs, const at::Tensor& out, anynpu_reduce_op reduce,
            std::span<const double> coefficients = {}) {
  const at::Tensor& first = **inputs.begin();
  const c10::ScalarType type = first.scalar_type();
  if (!is_float_type(type) && type != at::kInt && type != at::kLong) return std::nullopt;
  const auto matches_first = [&](const at::Tensor* tensor) { return matches(*tensor, first); };
  if (!std::ranges::all_of(inputs, matches_first) || (out.defined() && !matches(out, first))) {
    return std::nullopt;
  }
  const std::optional<Operands> lined = line_up(ANYNPU_OP_ELTWISE, out, inputs);
  if (!lined || !is_contiguous(lined->output)) return std::nullopt;
  const Op op = make_op(ANYNPU_OP_ELTWISE, std::span(lined->inputs).first(inputs.size()),
                        {&lined->output, 1}, reduce, coefficients);
  return launch(op, lined->result, first.device());
}

// A Python int or float beside a floating tensor, which leaves the result's dtype alone.
bool is_number_for(const at::Tensor& number, const at::Tensor& tensor) {
  return number.unsafeGetTensorImpl()->is_wrapped_number() && number.is_cpu() &&
         !number.is_complex() && number.scalar_type() != at::kBool &&
         is_float_type(tensor.scalar_type());
}

template <int Sign>
Result add(Arguments arguments, const at::Tensor& out) {
  const at::Tensor& self = arguments[0].toTensor();
  at::Tensor other = arguments[1].toTensor();
  const at::Scalar alpha = arguments[2].toScalar();
  if (!is_real(alpha)) return std::nullopt;
  // Saves a device the trip through the host. Half types would round the number too early.
  if (!host_memory() && is_number_for(other, self) && self.itemsize() >= sizeof(float)) {
    // A number that is too large becomes infinity here; fill_() would refuse it.
    other = empty_as(self, {}).fill_(other.to(self.scalar_type()).item());
  }
  const std::array coefficients{1.0, Sign * alpha.toDouble()};
  const bool floating = is_float_type(self.scalar_type());
  if (coefficients[1] == 1 && (floating || !alpha.isFloatingPoint())) {
    return fold({&self, &other}, out, ANYNPU_SUM);
  }
  if (!is_in_range(coefficients[1], self.scalar_type())) return std::nullopt;
  return fold({&self, &other}, out, ANYNPU_SUM, coefficients);
}

Result multiply(Arguments arguments, const at::Tensor& out) {
  const at::Tensor& self = arguments[0].toTensor();
  const at::Tensor& other = arguments[1].toTensor();
  if (!is_number_for(other, self)) return fold({&self, &other}, out, ANYNPU_PRODUCT);
  const double factor = other.item().toDouble();
  if (!can_scale(self, factor)) return std::nullopt;
  return fold({&self}, out, ANYNPU_SUM, {&factor, 1});
}

template <anynpu_reduce_op Reduce>
Result extreme(Arguments arguments, const at::Tensor& out) {
  return fold({&arguments[0].toTensor(), &arguments[1].toTensor()}, out, Reduce);
}

// ---- Matrix products ----

Result multiply_matrices(const at::Tensor& x, const at::Tensor& w, int64_t dims,
                         const at::Tensor& out, const at::Tensor& bias = {}, double alpha = 1,
                         double beta = 0) {
  if (!matches(x, w) || !matches(w, x) || !is_float_type(x.scalar_type())) return std::nullopt;
  if (x.dim() != dims || w.dim() != dims || x.size(-1) != w.size(-2)) return std::nullopt;
  if (x.numel() == 0 || w.numel() == 0 || (dims == 3 && x.size(0) != w.size(0)))
    return std::nullopt;
  at::DimVector shape(x.sizes());
  shape.back() = w.size(-1);
  if (bias.defined() && !(matches(bias, x) && at::is_expandable_to(bias.sizes(), shape))) {
    return std::nullopt;
  }
  if (out.defined()) {
    const auto shares_memory = [&](const at::Tensor& t) {
      return t.defined() && out.is_alias_of(t);
    };
    if (!matches(out, x) || out.sizes() != at::IntArrayRef(shape) || !out.is_contiguous() ||
        shares_memory(x) || shares_memory(w) || shares_memory(bias)) {
      return std::nullopt;
    }
  }
  const at::Tensor result = out.defined() ? out : empty_as(x, shape);
  const Tensor output = view_of(result);
  std::array<Tensor, 3> inputs{view_of(x), view_of(w)};
  // With beta 0, ATen ignores the bias even where it is NaN.
  const bool with_bias = beta != 0;
  if (with_bias) {
    const bool one_row = bias.dim() == 1 && bias.size(0) == shape.back();
    inputs[2] = one_row ? view_of(bias) : broadcast_to(view_of(bias), shape);
  }
  const std::array scalars{alpha, with_bias ? beta : 1};
  const bool scaled = scalars != std::array{1.0, 1.0};
  const Op op = make_op(ANYNPU_OP_MATMUL, std::span(inputs).first(with_bias ? 3 : 2), {&output, 1},
                        ANYNPU_SUM, std::span(scalars).first(scaled ? 2 : 0));
  return launch(op, result, x.device());
}

template <int Dims>
Result matmul(Arguments arguments, const at::Tensor& out) {
  return multiply_matrices(arguments[0].toTensor(), arguments[1].toTensor(), Dims, out);
}

Result addmm(Arguments arguments, const at::Tensor& out) {
  const at::Scalar beta = arguments[3].toScalar();
  const at::Scalar alpha = arguments[4].toScalar();
  if (!is_real(alpha) || !is_real(beta) || alpha.toDouble() == 0) return std::nullopt;
  const at::Tensor& x = arguments[1].toTensor();
  if (!can_scale(x, alpha.toDouble()) || !can_scale(x, beta.toDouble())) return std::nullopt;
  return multiply_matrices(x, arguments[2].toTensor(), 2, out, arguments[0].toTensor(),
                           alpha.toDouble(), beta.toDouble());
}

// ---- Fill and copy ----

Result fill_with(const at::Scalar& value, const at::Tensor& out) {
  const c10::ScalarType type = out.scalar_type();
  const bool known =
      is_float_type(type) || c10::isComplexType(type) || c10::isIntegralType(type, true);
  if (!known || !find_dtype(type) || is_lazy(out)) return std::nullopt;
  const std::optional<Operands> lined = line_up(ANYNPU_OP_FILL, out, {});
  if (!lined) return std::nullopt;
  Op op = make_op(ANYNPU_OP_FILL, {}, {&lined->output, 1});
  alignas(c10::complex<double>) std::byte element[sizeof(c10::complex<double>)];
  try {
    AT_DISPATCH_V2(type, "fill_", AT_WRAP([&] { new (element) scalar_t(value.to<scalar_t>()); }),
                   AT_EXPAND(AT_ALL_TYPES_AND_COMPLEX), AT_EXPAND(AT_BAREBONES_UNSIGNED_TYPES),
                   at::kBool, at::kHalf, at::kBFloat16, at::kComplexHalf);
  } catch (const std::exception&) {
    // The value does not fit. ATen's kernel raises that too, except for a single half element.
    return std::nullopt;
  }
  op.value = element;
  return launch(op, out, out.device());
}

Result fill(Arguments arguments, const at::Tensor& out) {
  return fill_with(arguments[1].toScalar(), out);
}

Result zero(Arguments, const at::Tensor& out) { return fill_with(0, out); }

bool needs_conversion(const at::Tensor& to, const at::Tensor& from) {
  return to.dtype() != from.dtype() || to.is_conj() != from.is_conj() ||
         to.is_neg() != from.is_neg();
}

// For memory that one plugin call can reach.
Result copy_within(const at::Tensor& to, const at::Tensor& from, c10::Device device) {
  // Other conversions differ between libraries in rounding, or out of range.
  const auto is_narrow_float = [](const at::Tensor& t) {
    return is_float_type(t.scalar_type()) && t.scalar_type() != at::kDouble && !is_lazy(t);
  };
  if (needs_conversion(to, from) && !(is_narrow_float(to) && is_narrow_float(from)))
    return std::nullopt;
  if (!find_dtype(to.scalar_type())) return std::nullopt;
  const std::optional<Operands> lined = line_up(ANYNPU_OP_COPY, to, {&from});
  if (!lined) return std::nullopt;
  const Tensor& input = lined->inputs[0];
  const Tensor& output = lined->output;
  if (input.data == output.data && input.dtype == output.dtype &&
      std::ranges::equal(strides_of(input), strides_of(output))) {
    return Served{to, Route::kNative};
  }
  // Overlap that the iterator cannot rule out is left to ATen's kernel.
  if (to.is_alias_of(from) && at::get_overlap_status(to, from) != at::MemOverlapStatus::No) {
    return std::nullopt;
  }
  return launch(make_op(ANYNPU_OP_COPY, {&input, 1}, {&output, 1}), to, device);
}

// Conversions happen on the host, which the data passes anyway.
Result copy_across(const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  at::assert_no_internal_overlap(to);
  const at::Tensor source = from.expand(to.sizes());
  if (!needs_conversion(to, from)) return Served{to, transfer(to, source, non_blocking)};
  const auto host_twin = [](const at::Tensor& tensor) {
    at::Tensor twin = at::empty_like(tensor, tensor.options().device(at::kCPU));
    twin._set_conj(tensor.is_conj());
    twin._set_neg(tensor.is_neg());
    return twin;
  };
  Route route = Route::kComposed;
  const at::Tensor host_from = from.is_cpu() ? from : host_twin(from);
  const at::Tensor host_to = to.is_cpu() ? to : host_twin(to);
  if (from.is_cpu()) {
    wait_until_readable(from, to.device());
  } else {
    route = std::max(route, transfer(host_from, from));
  }
  host_to.copy_(host_from);
  if (!to.is_cpu()) route = std::max(route, transfer(to, host_to));
  return Served{to, route};
}

Result copy_tensor(Arguments arguments, const at::Tensor& to) {
  const at::Tensor& from = arguments[1].toTensor();
  TORCH_CHECK(!to._is_zerotensor(), "ZeroTensors are immutable");
  if (from._is_zerotensor()) return Served{to.zero_(), Route::kComposed};
  // Another accelerator's memory is reached through its own copy kernel.
  const auto is_foreign = [](const at::Tensor& t) { return !t.is_cpu() && !t.is_privateuseone(); };
  if (is_foreign(to) || is_foreign(from)) return Served{to.copy_(from.cpu()), Route::kHost};
  if (host_memory() || to.device() == from.device()) {
    return copy_within(to, from, to.is_cpu() ? from.device() : to.device());
  }
  return copy_across(to, from, arguments[2].toBool());
}

}  // namespace

PluginOp find_plugin_op(std::string_view name) {
  static const std::map<std::string_view, PluginOp> ops{
      {"aten::add.Tensor", add<1>},
      {"aten::add_.Tensor", add<1>},
      {"aten::add.out", add<1>},
      {"aten::sub.Tensor", add<-1>},
      {"aten::sub_.Tensor", add<-1>},
      {"aten::sub.out", add<-1>},
      {"aten::mul.Tensor", multiply},
      {"aten::mul_.Tensor", multiply},
      {"aten::mul.out", multiply},
      {"aten::maximum", extreme<ANYNPU_MAX>},
      {"aten::maximum.out", extreme<ANYNPU_MAX>},
      {"aten::minimum", extreme<ANYNPU_MIN>},
      {"aten::minimum.out", extreme<ANYNPU_MIN>},
      {"aten::mm", matmul<2>},
      {"aten::mm.out", matmul<2>},
      {"aten::bmm", matmul<3>},
      {"aten::bmm.out", matmul<3>},
      {"aten::addmm", addmm},
      {"aten::addmm.out", addmm},
      {"aten::fill_.Scalar", fill},
      {"aten::zero_", zero},
      {"aten::copy_", copy_tensor},
  };
  const auto found = ops.find(name);
  return found != ops.end() ? found->second : nullptr;
}

}  // namespace anynpu::torch_ext::device
