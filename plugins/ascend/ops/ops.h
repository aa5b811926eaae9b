// The ops. Each has a test of whether the SDK can do it as the ABI describes it, and a launch.
#pragma once

#include "plugins/ascend/ops/aclnn.h"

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
void run_fused(const Op& op, const anynpu_call& call);
bool supports_mx_quantize(const Op& op);
void run_mx_quantize(const Op& op, const anynpu_call& call);
bool supports_mx_matmul(const Op& op);
void run_mx_matmul(const Op& op, const anynpu_call& call);

// Steps of the others.
void copy_tensor(const Tensor& from, const Tensor& to, const anynpu_call& call);
void clear_tensor(const Tensor& contiguous, const anynpu_call& call);
// y = a (op) b, with broadcasting. aclnn computes in the wider of the inputs' types and rounds once
// into y's. Only a sum takes a coefficient, for b, and then a must not have a half type.
void combine(anynpu_reduce_op reduce, const Tensor& a, const Tensor& b, const Tensor& y,
             const anynpu_call& call, double coefficient = 1);

}  // namespace anynpu::ascend
