// A second form of bias for matmul_all_reduce and matmul_reduce_scatter. One of the shape [M,N] is
// a term of this rank's partial product: reduce(x @ w + bias). Ranks may differ in whether they
// have one. Of the plugins only the host's is given this form; for the others core composes the op.
#pragma once

#include "anynpu/types.h"

namespace anynpu {

// Null if the op has no bias, or one that is added to its result.
inline const Tensor* partial_bias_of(const Op& op) {
  const bool is_reduced =
      op.kind == ANYNPU_OP_MATMUL_ALL_REDUCE || op.kind == ANYNPU_OP_MATMUL_REDUCE_SCATTER;
  const Tensor* bias = is_reduced ? bias_of(op) : nullptr;
  return bias != nullptr && bias->dims == 2 ? bias : nullptr;
}

}  // namespace anynpu
