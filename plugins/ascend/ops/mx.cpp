// The MX ops of the Ascend 950.
#include <array>
#include <string>

#include "plugins/ascend/ops/ops.h"

namespace anynpu::ascend {
namespace {

constexpr int64_t kBlock = 32;
// Values that share a scale along M, N and K, in 16 bits each.
constexpr int64_t kGroupSize = (int64_t{1} << 32) | (int64_t{1} << 16) | kBlock;
// The scale's exponent is floor(log2(max abs)) - emax.
constexpr int64_t kFloorScale = 0;

bool is_plain_float(anynpu_dtype dtype) { return is_half(dtype) || dtype == ANYNPU_FLOAT32; }

// aclnn takes scales as [rows, ceil(blocks / 2), 2]. That is our [rows, blocks] if the number of
// blocks is even; otherwise each row needs one more byte.
class PairedScales {
 public:
  PairedScales(const Tensor& ours, const anynpu_call& call) : ours_(ours), call_(call) {
    const std::array<int64_t, 3> shape{ours.shape[0], ceil_div(ours.shape[1], 2), 2};
    paired = is_padded() ? workspace_tensor(call, ours.dtype, shape)
                         : contiguous_tensor(ours.data, ours.dtype, shape);
  }

  const Tensor& load() {
    if (is_padded()) {
      clear_tensor(paired, call_);
      copy_tensor(ours_, without_padding(), call_);
    }
    return paired;
  }

  void store() const {
    if (is_padded()) copy_tensor(without_padding(), ours_, call_);
  }

  Tensor paired{};

 private:
  [[nodiscard]] bool is_padded() const { return ours_.shape[1] % 2 != 0; }
  [[nodiscard]] Tensor without_padding() const {
    const int64_t blocks = ours_.shape[1];
    return slice(contiguous_tensor(paired.data, ours_.dtype, {ours_.shape[0], blocks + 1}), 1, 0,
                 blocks);
  }

  Tensor ours_;
  const anynpu_call& call_;
};

}  // namespace

// Other chips export these operators too, for other types.
bool supports_mx_quantize(const Op& op) {
  return cann().chip.mx && cann().opapi.aclnnDynamicMxQuant && is_plain_float(op.inputs[0].dtype);
}

void run_mx_quantize(const Op& op, const anynpu_call& call) {
  const Tensor& data = op.outputs[0];
  const PairedScales scales(op.outputs[1], call);
  std::string ties_to_even = "rint";
  run_operator(ACLNN(DynamicMxQuant), call, op.inputs[0], /*axis=*/1, ties_to_even.data(),
               acl_type(data.dtype), kBlock, kFloorScale, data, scales.paired);
  scales.store();
}

bool supports_mx_matmul(const Op& op) {
  const Tensor& a = op.inputs[0];
  return cann().chip.mx && cann().opapi.aclnnQuantMatmulV5 && a.dtype == op.inputs[2].dtype &&
         a.shape[1] != 0 && is_plain_float(op.outputs[0].dtype);
}

void run_mx_matmul(const Op& op, const anynpu_call& call) {
  PairedScales a_scales(op.inputs[1], call);
  PairedScales b_scales(op.inputs[3], call);
  run_operator(ACLNN(QuantMatmulV5), call, op.inputs[0], op.inputs[2], a_scales.load(),
               b_scales.load(), /*yScale=*/nullptr, /*x1Offset=*/nullptr, /*x2Offset=*/nullptr,
               /*yOffset=*/nullptr, bias_of(op), /*transposeX1=*/false, /*transposeX2=*/true,
               kGroupSize, op.outputs[0]);
}

}  // namespace anynpu::ascend
