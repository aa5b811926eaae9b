// What the ops have in common: checks that name the argument, and shapes. Everything here also
// takes meta tensors with symbolic shapes, so one kernel can serve as its own fake kernel.
#pragma once

#include <ATen/core/Tensor.h>

#include <initializer_list>
#include <string_view>

#include "anynpu/types.h"

namespace anynpu::torch_ext {

using SymShape = c10::SymDimVector;

struct Argument {
  std::string_view name;
  const at::Tensor& tensor;
};

// Wrong dtypes raise TypeError and the rest ValueError, as "op: argument has ...; expected ...".
class Checks {
 public:
  explicit Checks(std::string_view op) : op_(op) {}

  void dtype(Argument argument, std::initializer_list<c10::ScalarType> allowed) const;
  void same_dtype(Argument argument, Argument other) const;
  void same_device(Argument argument, Argument other) const;
  void dims(Argument argument, int64_t count) const;
  void min_dims(Argument argument, int64_t count) const;
  // `why` ends the message, as in "to match x".
  void shape(Argument argument, c10::SymIntArrayRef expected, std::string_view why) const;
  void multiple_of(Argument argument, int64_t dim, int64_t step, std::string_view why) const;
  // Returns the value's index among the choices.
  size_t choice(std::string_view name, std::string_view value,
                std::initializer_list<std::string_view> choices) const;

 private:
  std::string_view op_;
};

// Whether autograd follows the tensor, backward or forward.
bool is_differentiated(const at::Tensor& tensor);

// The tensor's shape with another last dim.
SymShape with_last_dim(const at::Tensor& tensor, c10::SymInt extent);

// [..., K] as [M, K]: a view if the strides allow it, and a copy otherwise.
at::Tensor as_rows(const at::Tensor& tensor);

// The same for a contiguous tensor with real memory, without the cost of a torch view.
Tensor rows_of(const at::Tensor& contiguous);

}  // namespace anynpu::torch_ext
