// The ATen ops that the plugin's own kernels can serve.
#pragma once

#include <ATen/core/ivalue.h>

#include <optional>
#include <span>
#include <string_view>

#include "anynpu/stats.h"

namespace anynpu::torch_ext::device {

struct Served {
  at::Tensor result;
  Route route;
};

// Declines, having written nothing, unless the result is what ATen's kernel would give. Faulty
// arguments may be declined too: the CPU kernel then raises the usual error. `out` is undefined
// for a functional call.
using PluginOp = std::optional<Served> (*)(std::span<const c10::IValue> arguments,
                                           const at::Tensor& out);

// Takes a name such as "aten::add.Tensor". Null for the other ops.
PluginOp find_plugin_op(std::string_view name);

}  // namespace anynpu::torch_ext::device
