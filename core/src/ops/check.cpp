// The argument checks that plugins rely on.
#include <algorithm>

#include "anynpu/ops.h"

namespace anynpu {
namespace {

constexpr int64_t kMxBlock = 32;

class Checker {
 public:
  Checker(const Op& op, int group_size) : op_(op), ranks_(group_size) {}

  void check() const {
    for (const Tensor& tensor : inputs_of(op_)) well_formed(tensor);
    for (const Tensor& tensor : outputs_of(op_)) well_formed(tensor);
    switch (op_.kind) {
      case ANYNPU_OP_COPY:
        counts(1, 1, 1);
        shape("to", out(0), shape_of(in(0)));
        return;
      case ANYNPU_OP_FILL:
        counts(0, 0, 1);
        if (op_.value == nullptr) refuse("value is null; expected one element");
        return;
      case ANYNPU_OP_ELTWISE:
        eltwise();
        break;
      case ANYNPU_OP_MATMUL:
        matmul();
        break;
      case ANYNPU_OP_MX_QUANTIZE:
        counts(1, 1, 2);
        floating("x", in(0));
        shape("x", in(0), mx_shape("data", out(0), out(1)));
        contiguous("x", in(0));
        break;
      case ANYNPU_OP_MX_DEQUANTIZE:
        counts(2, 2, 1);
        floating("the output", out(0));
        shape("the output", out(0), mx_shape("data", in(0), in(1)));
        break;
      case ANYNPU_OP_MX_MATMUL:
        mx_matmul();
        break;
      default:
        fused_matmul();
    }
    for (const Tensor& tensor : outputs_of(op_)) contiguous("the output", tensor);
  }

 private:
  using Shape = std::span<const int64_t>;
  using Matrix = std::array<int64_t, 2>;

  [[nodiscard]] const Tensor& in(size_t index) const { return op_.inputs[index]; }
  [[nodiscard]] const Tensor& out(size_t index) const { return op_.outputs[index]; }

  template <typename... Args>
  [[noreturn]] void refuse(std::format_string<Args...> text, Args&&... args) const {
    fail(ANYNPU_INVALID_ARGUMENT, "{}: {}", name_of(op_.kind),
         std::format(text, std::forward<Args>(args)...));
  }

  void well_formed(const Tensor& t) const {
    if (t.dims < 0 || t.dims > ANYNPU_MAX_DIMS || static_cast<size_t>(t.dtype) >= kDtypes.size()) {
      refuse("a tensor has an unknown dtype, or not 0 to {} dims", ANYNPU_MAX_DIMS);
    }
    for (int d = 0; d < t.dims; ++d) {
      if (t.shape[d] < 0 || t.strides[d] < 0)
        refuse("{} has a negative size or stride", describe(t));
    }
    if (t.data == nullptr && element_count(t) > 0) refuse("{} has no data", describe(t));
  }

  void counts(size_t least, size_t most, size_t outputs) const {
    if (op_.input_count < least || op_.input_count > most || op_.output_count != outputs) {
      refuse("got {} inputs and {} outputs; expected {}{} and {}", op_.input_count,
             op_.output_count, least, most > least ? " or more" : "", outputs);
    }
  }
  void shape(std::string_view name, const Tensor& t, Shape expected) const {
    if (!std::ranges::equal(shape_of(t), expected)) {
      refuse("{} is {}; expected the shape [{}]", name, describe(t), join(expected));
    }
  }
  void dims(std::string_view name, const Tensor& t, int expected) const {
    if (t.dims != expected) refuse("{} is {}; expected {} dims", name, describe(t), expected);
  }
  void dtype(std::string_view name, const Tensor& t, anynpu_dtype expected) const {
    if (t.dtype != expected) refuse("{} is {}; expected {}", name, describe(t), name_of(expected));
  }
  void floating(std::string_view name, const Tensor& t) const {
    if (!is_float(t.dtype)) {
      refuse("{} is {}; expected float16, bfloat16, float32 or float64", name, describe(t));
    }
  }
  void contiguous(std::string_view name, const Tensor& t) const {
    if (!is_contiguous(t)) refuse("{} is strided; expected it to be contiguous", name);
  }

  void eltwise() const {
    counts(1, SIZE_MAX, 1);
    if (static_cast<size_t>(op_.reduce) >= kReduceOpNames.size()) refuse("unknown reduce op");
    if (!is_reducible(in(0).dtype, op_.reduce)) {
      refuse("{} is not defined for {}", name_of(op_.reduce), name_of(in(0).dtype));
    }
    for (const Tensor& input : inputs_of(op_)) {
      shape("an input", input, shape_of(out(0)));
      dtype("an input", input, in(0).dtype);
    }
    if (is_integral(in(0).dtype) || !is_reducible(out(0).dtype, ANYNPU_PREMUL_SUM)) {
      dtype("the output", out(0), in(0).dtype);
    }
    const bool weighted = op_.reduce == ANYNPU_SUM || op_.reduce == ANYNPU_PREMUL_SUM;
    const size_t expected = weighted ? op_.input_count : size_t{op_.reduce == ANYNPU_AVG};
    if (op_.scalar_count != 0 && op_.scalar_count != expected) {
      refuse("got {} coefficients; expected none or {}", op_.scalar_count, expected);
    }
    if (op_.reduce == ANYNPU_AVG && op_.scalar_count == 1 && !(op_.scalars[0] >= 1)) {
      refuse("the divisor is {}; expected at least 1", op_.scalars[0]);
    }
  }

  // Returns N.
  [[nodiscard]] int64_t operands(int matrix_dims) const {
    const Tensor& x = in(0);
    floating("x", x);
    dims("x", x, matrix_dims);
    dims("weight", in(1), matrix_dims);
    dtype("weight", in(1), x.dtype);
    Tensor expected = transposed(x);
    const int64_t n = expected.shape[matrix_dims - 1] = in(1).shape[matrix_dims - 1];
    shape("weight", in(1), shape_of(expected));
    if (const Tensor* bias = bias_of(op_)) {
      dtype("bias", *bias, x.dtype);
      const bool whole = op_.kind != ANYNPU_OP_ALL_GATHER_MATMUL && bias->dims == 2;
      shape("bias", *bias, Shape(Matrix{x.shape[0], n}).last(whole ? 2 : 1));
    }
    return n;
  }

  void matmul() const {
    counts(2, 3, 1);
    Tensor expected = in(0);
    const int matrix_dims = in(0).dims == 3 && bias_of(op_) == nullptr ? 3 : 2;
    expected.shape[matrix_dims - 1] = operands(matrix_dims);
    shape("the output", out(0), shape_of(expected));
    if (!is_half(in(0).dtype) || out(0).dtype != ANYNPU_FLOAT32) {
      dtype("the output", out(0), in(0).dtype);
    }
    if (op_.scalar_count != 0 && op_.scalar_count != 2) {
      refuse("got {} scalars; expected none, or alpha and beta", op_.scalar_count);
    }
  }

  void fused_matmul() const {
    const bool gathers = op_.kind == ANYNPU_OP_ALL_GATHER_MATMUL;
    counts(2, 3, gathers ? 2 : 1);
    const int64_t n = operands(2);
    int64_t rows = in(0).shape[0];
    if (op_.reduce != ANYNPU_SUM && op_.reduce != ANYNPU_AVG) refuse("expected SUM or AVG");
    if (op_.chunks < 0) refuse("chunks is {}; expected 0 or more", op_.chunks);
    if (gathers) {
      rows *= ranks_;
      shape("gathered", out(1), Matrix{rows, in(0).shape[1]});
    } else if (op_.kind == ANYNPU_OP_MATMUL_REDUCE_SCATTER) {
      if (rows % ranks_ != 0) {
        refuse("x has {} rows; expected a multiple of the group size {}", rows, ranks_);
      }
      rows /= ranks_;
    }
    shape("the output", out(0), Matrix{rows, n});
    for (const Tensor& output : outputs_of(op_)) dtype("the output", output, in(0).dtype);
  }

  // The rows and K of the values that `data` and `scale` hold.
  [[nodiscard]] Matrix mx_shape(std::string_view name, const Tensor& data,
                                const Tensor& scale) const {
    dims(name, data, 2);
    const bool packed = data.dtype == ANYNPU_FLOAT4_E2M1_X2;
    if (!packed) dtype(name, data, ANYNPU_FLOAT8_E4M3FN);
    const int64_t k = data.shape[1] * (packed ? 2 : 1);
    if (k % kMxBlock != 0) refuse("{} holds K = {}; expected a multiple of {}", name, k, kMxBlock);
    dtype("a scale", scale, ANYNPU_FLOAT8_E8M0);
    shape("a scale", scale, Matrix{data.shape[0], k / kMxBlock});
    contiguous(name, data);
    contiguous("a scale", scale);
    return {data.shape[0], k};
  }

  void mx_matmul() const {
    counts(4, 5, 1);
    const auto [m, k] = mx_shape("a", in(0), in(1));
    const auto [n, b_k] = mx_shape("b", in(2), in(3));
    if (b_k != k) refuse("b holds K = {}; expected {}, as in a", b_k, k);
    floating("the output", out(0));
    shape("the output", out(0), Matrix{m, n});
    if (const Tensor* bias = bias_of(op_)) {
      dtype("bias", *bias, ANYNPU_FLOAT32);
      shape("bias", *bias, std::array{n});
      contiguous("bias", *bias);
    }
  }

  const Op& op_;
  int ranks_;
};

}  // namespace

void check_op(const Op& op, int group_size) {
  if (static_cast<size_t>(op.kind) >= kOpNames.size()) {
    fail(ANYNPU_INVALID_ARGUMENT, "unknown op kind {}", static_cast<int>(op.kind));
  }
  Checker(op, group_size).check();
}

}  // namespace anynpu
