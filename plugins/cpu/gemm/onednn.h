// Large products on oneDNN, which has kernels for matrix units that the portable ones can't reach.
#pragma once

#include "plugins/cpu/gemm/matrix.h"

namespace anynpu::cpu::gemm {

// Whether oneDNN should take the product: it is large and has plain strides, and either oneDNN
// has an AMX, SVE or Arm Compute Library kernel for these very strides, or the option `onednn`
// asks for it. oneDNN's reference code is never chosen.
bool suits_onednn(const Product& product);

// Returns false, having done nothing, unless the product suits oneDNN.
bool multiply_on_onednn(const Product& product, int threads);

}  // namespace anynpu::cpu::gemm
