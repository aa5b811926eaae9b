// The matmul ops, as the dispatcher calls them.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>
#include <tuple>

namespace anynpu::torch_ext {

using Bias = std::optional<at::Tensor>;

// anynpu::matmul, the plugin's product with no communication.
using LocalMatmul = at::Tensor(const at::Tensor& x, const at::Tensor& weight, const Bias& bias);
// npu::matmul_all_reduce and npu::matmul_reduce_scatter.
using ReducingMatmul = at::Tensor(const at::Tensor& x, const at::Tensor& weight, const Bias& bias,
                                  std::string_view group, std::string_view reduce_op,
                                  int64_t chunks);
// npu::all_gather_matmul.
using GatheringMatmul = std::tuple<at::Tensor, at::Tensor>(const at::Tensor& x,
                                                           const at::Tensor& weight,
                                                           const Bias& bias, std::string_view group,
                                                           int64_t chunks);

}  // namespace anynpu::torch_ext
