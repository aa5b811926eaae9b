// MX_QUANTIZE on the Ascend 950, from elementwise operators. aclnnDynamicMxQuant would give other
// bytes than ours: NaN for a block with an infinity, and zeros for one under the lowest scale.
#include <array>

#include "plugins/ascend/kernels/kernels.h"

namespace anynpu::ascend {
namespace {

constexpr int64_t kBlockValues = 32;
constexpr int32_t kNanScale = 255;
constexpr int32_t kScaleBias = 127;

// The bits of a float32.
constexpr int32_t kMagnitudeBits = 0x7FFFFFFF;
constexpr int32_t kExponentBits = 0x7F800000;
constexpr int32_t kExponentUnit = 1 << 23;
constexpr int32_t kBeyondBfloat16 = 0xFFFF;

// Works on tensors with one row for each block.
class Quantizer {
 public:
  Quantizer(const Op& op, const anynpu_call& call)
      : call_(call),
        blocks_(element_count(op.outputs[1])),
        x_(by_blocks(op.inputs[0])),
        data_(by_blocks(op.outputs[0])),
        scale_bytes_(as_type(by_blocks(op.outputs[1]), ANYNPU_UINT8)),
        is_fp4_(data_.dtype == ANYNPU_FLOAT4_E2M1_X2) {}

  void run() const {
    const Tensor values = temporary(ANYNPU_FLOAT32, kBlockValues);
    const Tensor scratch = temporary(ANYNPU_INT32, kBlockValues);
    copy_tensor(x_, values, call_);

    // As integers, magnitudes keep their order and NaN is the largest.
    const Tensor peaks = temporary(ANYNPU_INT32, 1);
    apply(ANYNPU_BAND, as_type(values, ANYNPU_INT32), kMagnitudeBits, scratch);
    run_operator(ACLNN(Amax), call_, scratch, Axis{1}, /*keepDim=*/true, peaks);
    const Tensor scales = scales_for(peaks);

    combine(ANYNPU_PRODUCT, values, reciprocals_of(scales), values, call_);
    encode(values, scratch);
    mark_nan_blocks(peaks, scales);
    copy_tensor(low_bytes(scales), scale_bytes_, call_);
  }

 private:
  [[nodiscard]] Tensor by_blocks(const Tensor& t) const {
    return contiguous_tensor(t.data, t.dtype, {blocks_, element_count(t) / blocks_});
  }
  [[nodiscard]] Tensor temporary(anynpu_dtype dtype, int64_t columns) const {
    return workspace_tensor(call_, dtype, std::array{blocks_, columns});
  }
  [[nodiscard]] Tensor low_bytes(const Tensor& words) const {
    return slice(contiguous_tensor(words.data, ANYNPU_UINT8, {blocks_, 4}), 1, 0, 1);
  }

  // y = x (op) value
  void apply(anynpu_reduce_op op, const Tensor& x, double value, const Tensor& y) const {
    combine(op, x, constant(call_, x.dtype, Scalar::of(value)), y, call_);
  }
  void update(anynpu_reduce_op op, const Tensor& x, double value) const { apply(op, x, value, x); }

  // The peak's exponent field less that of the format's largest value, and at least 0.
  [[nodiscard]] Tensor scales_for(const Tensor& peaks) const {
    const Tensor scales = temporary(ANYNPU_INT32, 1);
    const Tensor exponents = temporary(ANYNPU_FLOAT32, 1);
    apply(ANYNPU_BAND, peaks, kExponentBits, scales);
    copy_tensor(scales, exponents, call_);
    update(ANYNPU_PRODUCT, exponents, 1.0 / kExponentUnit);
    copy_tensor(exponents, scales, call_);
    update(ANYNPU_SUM, scales, is_fp4_ ? -2 : -8);
    update(ANYNPU_MAX, scales, 0);
    return scales;
  }

  // 2^(127 - scale), which is always a normal float32.
  [[nodiscard]] Tensor reciprocals_of(const Tensor& scales) const {
    const Tensor bits = temporary(ANYNPU_INT32, 1);
    apply(ANYNPU_PRODUCT, scales, -kExponentUnit, bits);
    update(ANYNPU_SUM, bits, 2 * kScaleBias * kExponentUnit);
    return as_type(bits, ANYNPU_FLOAT32);
  }

  void encode(const Tensor& values, const Tensor& scratch) const {
    const double largest = is_fp4_ ? 6 : 448;
    update(ANYNPU_MIN, values, largest);
    update(ANYNPU_MAX, values, -largest);
    // The cast to 4 bits rounds to bfloat16 first. Rounding to odd beforehand makes that harmless.
    if (is_fp4_ && x_.dtype != ANYNPU_BFLOAT16) {
      const Tensor bits = as_type(values, ANYNPU_INT32);
      apply(ANYNPU_BAND, bits, kBeyondBfloat16, scratch);
      update(ANYNPU_SUM, scratch, kBeyondBfloat16);
      combine(ANYNPU_BOR, bits, scratch, bits, call_);
      update(ANYNPU_BAND, bits, ~kBeyondBfloat16);
    }
    run_operator(ACLNN(Cast), call_, values, acl_type(data_.dtype), data_);
  }

  // Gives those blocks the NaN scale and zeros. Overwrites `peaks`.
  void mark_nan_blocks(const Tensor& peaks, const Tensor& scales) const {
    const Tensor& marks = peaks;  // 255 for a block with NaN, else 0
    update(ANYNPU_SUM, marks, -kExponentBits);
    update(ANYNPU_MAX, marks, 0);
    update(ANYNPU_MIN, marks, 1);
    update(ANYNPU_PRODUCT, marks, kNanScale);
    combine(ANYNPU_BOR, scales, marks, scales, call_);
    update(ANYNPU_BXOR, marks, kNanScale);
    const Tensor bytes = as_type(data_, ANYNPU_UINT8);
    combine(ANYNPU_BAND, bytes, low_bytes(marks), bytes, call_);
  }

  const anynpu_call& call_;
  int64_t blocks_;
  Tensor x_;
  Tensor data_;
  Tensor scale_bytes_;
  bool is_fp4_;
};

}  // namespace

// The MX types came with CANN 9, as did the matmul on them.
bool supports_mx_quantize(const Op& op) {
  const Opapi& opapi = cann().opapi;
  return cann().chip.mx && opapi.aclnnQuantMatmulV5 && opapi.aclnnAmax && opapi.aclnnCast &&
         op.inputs[0].dtype != ANYNPU_FLOAT64;
}

void run_mx_quantize(const Op& op, const anynpu_call& call) { Quantizer(op, call).run(); }

}  // namespace anynpu::ascend
