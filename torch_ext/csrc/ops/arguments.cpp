#include "ops/arguments.h"

#include <ATen/core/grad_mode.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <ranges>

#include "bridge.h"
#include "compat/tensor_internals.h"

namespace anynpu::torch_ext {
namespace {

std::string dtype_name(c10::ScalarType type) { return std::string(c10::getDtypeNames(type).first); }

}  // namespace

void Checks::dtype(Argument argument, std::initializer_list<c10::ScalarType> allowed) const {
  const auto type = argument.tensor.scalar_type();
  TORCH_CHECK_TYPE(std::ranges::find(allowed, type) != allowed.end(), op_, ": ", argument.name,
                   " has dtype ", dtype_name(type), "; expected one of ",
                   join(allowed | std::views::transform(dtype_name)));
}

void Checks::same_dtype(Argument argument, Argument other) const {
  TORCH_CHECK_TYPE(argument.tensor.scalar_type() == other.tensor.scalar_type(), op_, ": ",
                   argument.name, " has dtype ", dtype_name(argument.tensor.scalar_type()),
                   "; expected ", dtype_name(other.tensor.scalar_type()), " to match ", other.name);
}

void Checks::same_device(Argument argument, Argument other) const {
  TORCH_CHECK_VALUE(argument.tensor.device() == other.tensor.device(), op_, ": ", argument.name,
                    " is on device ", argument.tensor.device(), "; expected ",
                    other.tensor.device(), " to match ", other.name);
}

void Checks::dims(Argument argument, int64_t count) const {
  TORCH_CHECK_VALUE(argument.tensor.dim() == count, op_, ": ", argument.name, " has shape ",
                    argument.tensor.sym_sizes(), "; expected ", count, "-D");
}

void Checks::min_dims(Argument argument, int64_t count) const {
  TORCH_CHECK_VALUE(argument.tensor.dim() >= count, op_, ": ", argument.name, " has shape ",
                    argument.tensor.sym_sizes(), "; expected at least ", count, "-D");
}

void Checks::shape(Argument argument, c10::SymIntArrayRef expected, std::string_view why) const {
  const auto equal = [](const c10::SymInt& a, const c10::SymInt& b) {
    return a.sym_eq(b).expect_true(__FILE__, __LINE__);
  };
  TORCH_CHECK_VALUE(std::ranges::equal(argument.tensor.sym_sizes(), expected, equal), op_, ": ",
                    argument.name, " has shape ", argument.tensor.sym_sizes(), "; expected ",
                    expected, " ", why);
}

void Checks::multiple_of(Argument argument, int64_t dim, int64_t step, std::string_view why) const {
  const c10::SymInt rest = argument.tensor.sym_size(dim) % step;
  TORCH_CHECK_VALUE(rest.sym_eq(0).expect_true(__FILE__, __LINE__), op_, ": ", argument.name,
                    " has shape ", argument.tensor.sym_sizes(), "; expected dim ", dim,
                    " to be a multiple of ", step, ", ", why);
}

size_t Checks::choice(std::string_view name, std::string_view value,
                      std::initializer_list<std::string_view> choices) const {
  const auto* found = std::ranges::find(choices, value);
  TORCH_CHECK_VALUE(found != choices.end(), op_, ": ", name, " is '", value, "'; expected one of ",
                    join(choices));
  return found - choices.begin();
}

bool is_differentiated(const at::Tensor& tensor) {
  return tensor.defined() &&
         ((tensor.requires_grad() && at::GradMode::is_enabled()) || compat::has_tangent(tensor));
}

SymShape with_last_dim(const at::Tensor& tensor, c10::SymInt extent) {
  SymShape shape(tensor.sym_sizes().begin(), tensor.sym_sizes().end());
  shape.back() = std::move(extent);
  return shape;
}

at::Tensor as_rows(const at::Tensor& tensor) {
  if (tensor.dim() == 2) return tensor;
  c10::SymInt rows = 1;
  for (int64_t dim = 0; dim + 1 < tensor.dim(); ++dim) rows *= tensor.sym_size(dim);
  return tensor.reshape_symint({rows, tensor.sym_size(-1)});
}

Tensor rows_of(const at::Tensor& contiguous) {
  const auto sizes = contiguous.sizes();
  return contiguous_tensor(data_of(contiguous), to_dtype(contiguous.scalar_type()),
                           {c10::multiply_integers(sizes.begin(), sizes.end() - 1), sizes.back()});
}

}  // namespace anynpu::torch_ext
