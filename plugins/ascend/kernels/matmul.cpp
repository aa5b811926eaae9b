// MATMUL, alone and fused with a collective.
#include <bit>
#include <limits>

#include "plugins/ascend/communicator.h"
#include "plugins/ascend/kernels/kernels.h"

namespace anynpu::ascend {
namespace {

// Every other math type lowers float32 to HF32 or float16.
constexpr int8_t kKeepDtype = 0;
// To HF32, or on the 910 to float16. Either holds every value of that chip's half types.
constexpr int8_t kLowerInputs = 1;

// The only values that the fused ops accept.
constexpr int64_t kCommTurn = 0;
constexpr int64_t kStreamMode = 1;
constexpr int64_t kGatherFirstOperand = 0;
constexpr const char* kSum = "sum";

// The range of K in the gather and scatter forms.
constexpr int64_t kLeastFusedK = 256;
constexpr int64_t kMostFusedK = 65534;

bool all_have_type(const Op& op, anynpu_dtype dtype) {
  const auto has_type = [&](const Tensor& tensor) { return tensor.dtype == dtype; };
  return std::ranges::all_of(inputs_of(op), has_type) &&
         std::ranges::all_of(outputs_of(op), has_type);
}

const Tensor* used_bias(const Op& op) { return scalar_of(op, 1) != 0 ? bias_of(op) : nullptr; }

// A transposed matrix stays so, which spares aclnn the transposition.
Tensor widened(const Tensor& matrix, const anynpu_call& call) {
  const bool by_columns = !is_contiguous(matrix) && is_contiguous(transposed(matrix));
  const Tensor source = by_columns ? transposed(matrix) : matrix;
  const Tensor wide = workspace_tensor(call, ANYNPU_FLOAT32, shape_of(source));
  copy_tensor(source, wide, call);
  return by_columns ? transposed(wide) : wide;
}

int most_ranks(anynpu_op_kind kind) {
  const Chip& chip = cann().chip;
  if (kind == ANYNPU_OP_MATMUL_ALL_REDUCE) return chip.matmul_all_reduce_ranks;
  return kind == ANYNPU_OP_MATMUL_REDUCE_SCATTER ? chip.matmul_reduce_scatter_ranks
                                                 : chip.all_gather_matmul_ranks;
}

bool fits_fused_limits(const Op& op) {
  const Tensor& x = op.inputs[0];
  const Tensor& w = op.inputs[1];
  for (const int64_t extent : {x.shape[0], x.shape[1], w.shape[1]}) {
    if (extent < 1 || extent > std::numeric_limits<int32_t>::max()) return false;
  }
  if (!is_contiguous(x) || !(is_contiguous(w) || is_contiguous(transposed(w)))) return false;
  const int ranks = op.comm->size;
  if (ranks < 2 || ranks > most_ranks(op.kind) || !std::has_single_bit<unsigned>(ranks)) {
    return false;
  }
  return op.kind == ANYNPU_OP_MATMUL_ALL_REDUCE ||
         (x.shape[1] >= kLeastFusedK && x.shape[1] <= kMostFusedK);
}

}  // namespace

// Core applies any other alpha and beta, in float32. aclnn would round a half product before it
// scales it, may round the scalars to float16, and takes those below 2^-23 for 0.
bool supports_matmul(const Op& op) {
  const anynpu_dtype dtype = op.inputs[0].dtype;
  const bool has_type =
      dtype == ANYNPU_FLOAT32 ? cann().chip.float32_matmul : is_half(dtype) && is_arithmetic(dtype);
  return has_type && scalar_of(op, 0) == 1 &&
         (used_bias(op) == nullptr || (scalar_of(op, 1) == 1 && op.outputs[0].dtype == dtype));
}

void run_matmul(const Op& op, const anynpu_call& call) {
  const Tensor& x = op.inputs[0];
  const Tensor& w = op.inputs[1];
  const Tensor& y = op.outputs[0];
  const Tensor* bias = used_bias(op);

  if (x.shape[x.dims - 1] == 0) {
    if (bias == nullptr) return clear_tensor(y, call);
    copy_tensor(broadcast_to(*bias, shape_of(y)), y, call);
  } else if (bias != nullptr) {
    run_operator(ACLNN(Addmm), call, *bias, x, w, Scalar::of(1.0), Scalar::of(1.0), y, kKeepDtype);
  } else if (y.dtype == x.dtype) {
    run_operator(ACLNN(Matmul), call, x, w, y, kKeepDtype);
  } else {
    // Before CANN 9.1 the product has the inputs' type, whatever the output's.
    run_operator(ACLNN(Matmul), call, widened(x, call), widened(w, call), y, kLowerInputs);
  }
}

bool supports_fused(const Op& op) {
  const anynpu_dtype dtype = op.inputs[0].dtype;
  if (op.comm == nullptr || !op.comm->agreed.fused || !op.comm->agreed.one_host) return false;
  if (op.reduce != ANYNPU_SUM || !is_half(dtype) || !all_have_type(op, dtype)) return false;
  const anynpu_comm* holder = Device::at(op.comm->device()).fused_comm;
  return fits_fused_limits(op) && (holder == nullptr || holder == op.comm);
}

bool reserve_fused(const Op& op) {
  const anynpu_comm* holder = nullptr;
  return !cann().chip.one_fused_communicator ||
         Device::at(op.comm->device()).fused_comm.compare_exchange_strong(holder, op.comm) ||
         holder == op.comm;
}

// The operators add their bias on every rank before the reduction, or ignore it, so they get none.
void run_fused(const Op& op, const anynpu_call& call) {
  const Tensor& x = op.inputs[0];
  const Tensor& w = op.inputs[1];
  const Tensor& y = op.outputs[0];
  const char* group = op.comm->name.c_str();
  op.comm->use([](HcclComm) {});  // throws after an abort
  if (op.kind == ANYNPU_OP_MATMUL_ALL_REDUCE) {
    run_operator(ACLNN(MatmulAllReduce), call, x, w, nullptr, group, kSum, kCommTurn, kStreamMode,
                 y);
  } else if (op.kind == ANYNPU_OP_MATMUL_REDUCE_SCATTER) {
    run_operator(ACLNN(MatmulReduceScatter), call, x, w, nullptr, group, kSum, kCommTurn,
                 kStreamMode, y);
  } else {
    run_operator(ACLNN(AllGatherMatmul), call, x, w, nullptr, group, kGatherFirstOperand, kCommTurn,
                 kStreamMode, y, op.outputs[1]);
  }
  if (const Tensor* bias = bias_of(op)) {
    combine(ANYNPU_SUM, y, *bias, y, call);
  }
}

}  // namespace anynpu::ascend
