// The plugin's kernels. Each has a test of whether the SDK can do an op as the ABI describes it,
// and a launch.
#pragma once

#include "anynpu/kernel_table.h"
#include "plugins/ascend/kernels/aclnn.h"

namespace anynpu::ascend {

bool supports_copy(const Op& op);
void run_copy(const Op& op, const anynpu_call& call);
bool supports_fill(const Op& op);
void run_fill(const Op& op, const anynpu_call& call);
bool supports_eltwise(const Op& op);
void run_eltwise(const Op& op, const anynpu_call& call);
bool supports_matmul(const Op& op);
void run_matmul(const Op& op, const anynpu_call& call);
bool supports_fused(const Op& op);
bool reserve_fused(const Op& op);
void run_fused(const Op& op, const anynpu_call& call);
bool supports_mx_quantize(const Op& op);
void run_mx_quantize(const Op& op, const anynpu_call& call);
bool supports_mx_matmul(const Op& op);
void run_mx_matmul(const Op& op, const anynpu_call& call);
bool supports_rms_norm(const Op& op);
void run_rms_norm(const Op& op, const anynpu_call& call);
void run_rms_norm_backward(const Op& op, const anynpu_call& call);

inline constexpr auto kKernels = std::to_array<support::Kernel>({
    {ANYNPU_OP_COPY, run_copy, supports_copy},
    {ANYNPU_OP_FILL, run_fill, supports_fill},
    {ANYNPU_OP_ELTWISE, run_eltwise, supports_eltwise},
    {ANYNPU_OP_MATMUL, run_matmul, supports_matmul},
    {ANYNPU_OP_MATMUL_ALL_REDUCE, run_fused, supports_fused, nullptr, reserve_fused},
    {ANYNPU_OP_MATMUL_REDUCE_SCATTER, run_fused, supports_fused, nullptr, reserve_fused},
    {ANYNPU_OP_ALL_GATHER_MATMUL, run_fused, supports_fused, nullptr, reserve_fused},
    {ANYNPU_OP_MX_QUANTIZE, run_mx_quantize, supports_mx_quantize},
    {ANYNPU_OP_MX_MATMUL, run_mx_matmul, supports_mx_matmul},
    {ANYNPU_OP_RMS_NORM, run_rms_norm, supports_rms_norm},
    {ANYNPU_OP_RMS_NORM_BACKWARD, run_rms_norm_backward, supports_rms_norm},
});

// Steps of the others.
void copy_tensor(const Tensor& from, const Tensor& to, const anynpu_call& call);
void clear_tensor(const Tensor& contiguous, const anynpu_call& call);
// y = a (op) b, with broadcasting. aclnn computes in the wider of the inputs' types and rounds once
// into y's. Only a sum takes a coefficient, for b, and then a must not have a half type.
void combine(anynpu_reduce_op reduce, const Tensor& a, const Tensor& b, const Tensor& y,
             const anynpu_call& call, double coefficient = 1);

}  // namespace anynpu::ascend
