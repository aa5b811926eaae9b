// The plugin's kernels. Each has a test of whether CNNL can do an op as the ABI describes it, and a
// launch. Several of CNNL's enum values are known only from other releases; the host's known
// answers leave out a kernel for which one is wrong.
#pragma once

#include "anynpu/kernel_table.h"
#include "plugins/cambricon/kernels/cnnl.h"

namespace anynpu::cambricon {

bool supports_copy(const Op& op);
void run_copy(const Op& op, const anynpu_call& lent);
bool supports_eltwise(const Op& op);
void run_eltwise(const Op& op, const anynpu_call& lent);
bool supports_matmul(const Op& op);
void run_matmul(const Op& op, const anynpu_call& lent);
bool supports_rms_norm(const Op& op);
void run_rms_norm(const Op& op, const anynpu_call& lent);
void run_rms_norm_backward(const Op& op, const anynpu_call& lent);

inline constexpr auto kKernels = std::to_array<support::Kernel>({
    {ANYNPU_OP_COPY, run_copy, supports_copy},
    {ANYNPU_OP_ELTWISE, run_eltwise, supports_eltwise},
    {ANYNPU_OP_MATMUL, run_matmul, supports_matmul},
    {ANYNPU_OP_RMS_NORM, run_rms_norm, supports_rms_norm},
    {ANYNPU_OP_RMS_NORM_BACKWARD, run_rms_norm_backward, supports_rms_norm},
});

// A step of the others, between tensors of one dtype.
void copy_tensor(const Tensor& from, const Tensor& to, const CnnlLaunch& launch);

}  // namespace anynpu::cambricon
