#include "plugins/cambricon/kernels.h"

#include <algorithm>
#include <climits>
#include <ranges>

namespace anynpu::cambricon {
namespace {

// ---- Which ops fit ----

std::optional<cnnlDataType_t> arithmetic_type(anynpu_dtype dtype) {
  switch (dtype) {
    case ANYNPU_FLOAT16:
      return CNNL_DTYPE_HALF;
    case ANYNPU_BFLOAT16:
      return CNNL_DTYPE_BFLOAT16;
    case ANYNPU_FLOAT32:
      return CNNL_DTYPE_FLOAT;
    case ANYNPU_INT32:
      return CNNL_DTYPE_INT32;
    default:
      return std::nullopt;  // CNNL keeps float64 as float32
  }
}

// Copies move bits, so an integer of the right width stands for any dtype.
std::optional<cnnlDataType_t> storage_type(anynpu_dtype dtype) {
  if (static_cast<size_t>(dtype) >= kDtypes.size()) return std::nullopt;
  switch (size_of(dtype)) {
    case 1:
      return CNNL_DTYPE_UINT8;
    case 2:
      return CNNL_DTYPE_INT16;
    case 4:
      return CNNL_DTYPE_INT32;
    case 8:
      return CNNL_DTYPE_INT64;
    default:
      return std::nullopt;
  }
}

// CNNL broadcasts by extents of 1, where the ABI has strides of 0.
Tensor unbroadcast(Tensor tensor) {
  for (int d = 0; d < tensor.dims; ++d) {
    if (tensor.strides[d] == 0) tensor.shape[d] = 1;
  }
  return tensor;
}

// CNNL derives the output's shape from the inputs, so one of them must have all of it.
bool fit_elementwise(const Tensor& a, const Tensor& b) {
  return is_contiguous(unbroadcast(a)) && is_contiguous(unbroadcast(b)) &&
         (is_contiguous(a) || is_contiguous(b));
}

std::optional<Ability> unary_ability(const Tensor& from, const Tensor& to) {
  const auto is_real = [](anynpu_dtype dtype) { return is_half(dtype) || dtype == ANYNPU_FLOAT32; };
  if (!is_real(from.dtype) || !is_real(to.dtype) || !is_contiguous(from) || !is_contiguous(to)) {
    return std::nullopt;
  }
  if (from.dtype != to.dtype && is_half(from.dtype) && is_half(to.dtype)) return std::nullopt;
  return Ability{Kernel::kScale, from.dtype, to.dtype};
}

std::optional<Ability> copy_ability(const Tensor& from, const Tensor& to) {
  if (from.dtype != to.dtype) return unary_ability(from, to);
  if (!storage_type(to.dtype)) return std::nullopt;
  return Ability{Kernel::kCopy, ANYNPU_FLOAT32};
}

std::optional<Ability> eltwise_ability(const Op& op) {
  const Tensor& a = op.inputs[0];
  const Tensor& out = op.outputs[0];
  if (op.input_count == 1 && op.reduce == ANYNPU_SUM) return unary_ability(a, out);
  if (op.input_count != 2 || a.dtype != out.dtype || !arithmetic_type(out.dtype)) {
    return std::nullopt;
  }
  const Tensor& b = op.inputs[1];
  if (!fit_elementwise(a, b) || (is_integral(out.dtype) && op.scalar_count > 0)) {
    return std::nullopt;
  }
  switch (op.reduce) {
    case ANYNPU_SUM:
      return Ability{Kernel::kAdd, out.dtype};
    case ANYNPU_MAX:
      return Ability{Kernel::kMaximum, out.dtype};
    case ANYNPU_MIN:
      return Ability{Kernel::kMinimum, out.dtype};
    case ANYNPU_PRODUCT:
      if (!is_contiguous(a) || !is_contiguous(b)) return std::nullopt;
      return Ability{Kernel::kMultiply, out.dtype};
    default:
      return std::nullopt;
  }
}

std::optional<Ability> matmul_ability(const Op& op) {
  const Tensor& x = op.inputs[0];
  const Tensor* bias = bias_of(op);
  const auto is_dense = [](const Tensor& matrix) {
    return is_contiguous(matrix) || is_contiguous(transposed(matrix));
  };
  if (x.dims != 2 || x.shape[1] == 0 || !is_dense(x) || !is_dense(op.inputs[1]) ||
      (bias != nullptr && bias->dtype != op.outputs[0].dtype)) {
    return std::nullopt;
  }
  return Ability{bias != nullptr ? Kernel::kMatmulWithBias : Kernel::kMatmul, x.dtype,
                 op.outputs[0].dtype};
}

// ---- Calls ----

class Descriptor : public Owned<cnnlTensorDescriptor_t, &Cnnl::cnnlCreateTensorDescriptor,
                                &Cnnl::cnnlDestroyTensorDescriptor> {
 public:
  Descriptor(Tensor tensor, cnnlDataType_t type) {
    // CNNL has no tensors without dims, and looks at the strides of extents of 1.
    if (tensor.dims == 0) tensor = contiguous_tensor(tensor.data, tensor.dtype, {1});
    if (is_contiguous(tensor)) tensor = contiguous_tensor(nullptr, tensor.dtype, shape_of(tensor));
    call(&Cnnl::cnnlSetTensorDescriptorEx_v2, get(), CNNL_LAYOUT_ARRAY, type, tensor.dims,
         +tensor.shape, +tensor.strides);
  }
  explicit Descriptor(const Tensor& tensor) : Descriptor(tensor, *arithmetic_type(tensor.dtype)) {}
};

using OpTensorDescriptor = Owned<cnnlOpTensorDescriptor_t, &Cnnl::cnnlCreateOpTensorDescriptor,
                                 &Cnnl::cnnlDestroyOpTensorDescriptor>;
using MatmulDescriptor = Owned<cnnlMatMulDescriptor_t, &Cnnl::cnnlCreateMatMulDescriptor,
                               &Cnnl::cnnlDestroyMatMulDescriptor>;
using MatmulAlgorithm =
    Owned<cnnlMatMulAlgo_t, &Cnnl::cnnlCreateMatMulAlgo, &Cnnl::cnnlDestroyMatMulAlgo>;
using MatmulHeuristic = Owned<cnnlMatMulHeuristicResult_t, &Cnnl::cnnlCreateMatMulHeuristicResult,
                              &Cnnl::cnnlDestroyMatMulHeuristicResult>;

double scalar_of(const Op& op, size_t index) {
  return index < op.scalar_count ? op.scalars[index] : 1;
}

// On the MLU300, neither side of a strided copy may span more than INT_MAX elements. Returns the
// dim that adds most to a span beyond that.
std::optional<int> dim_to_split(const Tensor& from, const Tensor& to) {
  const Tensor& wider = extent_bytes(from) > extent_bytes(to) ? from : to;
  if (extent_bytes(wider) / size_of(wider.dtype) <= INT_MAX) return std::nullopt;
  const auto span = [&](int d) { return (wider.shape[d] - 1) * wider.strides[d]; };
  return std::ranges::max(std::views::iota(0, wider.dims), {}, span);
}

class Launcher {
 public:
  Launcher(cnnlHandle_t handle, const anynpu_call& launch) : handle_(handle), launch_(launch) {}

  void copy(const Tensor& from, const Tensor& to) const {
    if (is_contiguous(from) && is_contiguous(to)) {
      if (from.data == to.data) return;
      return call(&Cnrt::cnrtMemcpyAsync_V3, to.data, from.data, extent_bytes(to), launch_.stream,
                  cnrtMemcpyDevToDev);
    }
    if (const auto dim = dim_to_split(from, to)) {
      const int64_t half = to.shape[*dim] / 2;
      const int64_t rest = to.shape[*dim] - half;
      copy(slice(from, *dim, 0, half), slice(to, *dim, 0, half));
      return copy(slice(from, *dim, half, rest), slice(to, *dim, half, rest));
    }
    const Descriptor source(from, *storage_type(to.dtype));
    const Descriptor target(to, *storage_type(to.dtype));
    const auto [scratch, bytes] =
        workspace(&Cnnl::cnnlGetCopyWorkspaceSize, handle_, source.get(), target.get());
    call(&Cnnl::cnnlCopy_v2, handle_, source.get(), from.data, target.get(), to.data, scratch,
         bytes);
  }

  void add(const Tensor& a, double alpha, const Tensor& b, double beta, const Tensor& out) const {
    const bool integers = is_integral(out.dtype);
    const OpTensorDescriptor addition;
    call(&Cnnl::cnnlSetOpTensorDescriptor, addition.get(), CNNL_OP_TENSOR_ADD,
         integers ? CNNL_DTYPE_INT32 : CNNL_DTYPE_FLOAT, CNNL_NOT_PROPAGATE_NAN);
    const std::array<float, 3> real_factors{float(alpha), float(beta), 0};
    const std::array<int32_t, 3> integer_factors{1, 1, 0};
    const auto factor = [&](size_t i) {
      return integers ? static_cast<const void*>(&integer_factors[i]) : &real_factors[i];
    };
    const Descriptor left(unbroadcast(a));
    const Descriptor right(unbroadcast(b));
    const Descriptor result(out);
    const auto [scratch, bytes] = workspace(&Cnnl::cnnlGetOpTensorWorkspaceSize, handle_,
                                            left.get(), right.get(), result.get());
    call(&Cnnl::cnnlOpTensor, handle_, addition.get(), factor(0), left.get(), a.data, factor(1),
         right.get(), b.data, scratch, bytes, factor(2), result.get(), out.data);
  }

  // Most values of CNNL's cast enum are not public, but its add takes mixed types. Adding -0 in the
  // output's type changes no value.
  void scale(const Tensor& from, double factor, const Tensor& to) const {
    const size_t bytes = size_of(to.dtype);
    auto* zero = static_cast<std::byte*>(support::workspace(launch_, bytes));
    call(&Cnrt::cnrtMemsetAsync, zero, 0, bytes - 1, launch_.stream);
    call(&Cnrt::cnrtMemsetAsync, zero + bytes - 1, 0x80, size_t{1}, launch_.stream);
    add(from, factor, broadcast_to(contiguous_tensor(zero, to.dtype, {}), shape_of(to)), 1, to);
  }

  void cast(const Tensor& half, const Tensor& wide) const {
    const Descriptor source(half);
    const Descriptor target(wide);
    call(&Cnnl::cnnlCastDataType, handle_, source.get(), half.data, CNNL_CAST_HALF_TO_FLOAT_INF,
         target.get(), wide.data);
  }

  template <typename Size, typename Function>
  void extremum(Size size, Function function, const Op& op) const {
    const Descriptor left(unbroadcast(op.inputs[0]));
    const Descriptor right(unbroadcast(op.inputs[1]));
    const Descriptor result(op.outputs[0]);
    const auto [scratch, bytes] = workspace(size, handle_, result.get());
    call(function, handle_, left.get(), op.inputs[0].data, right.get(), op.inputs[1].data,
         result.get(), op.outputs[0].data, scratch, bytes);
  }

  void multiply(const Tensor& a, const Tensor& b, const Tensor& out) const {
    Tensor product = out;  // cnnlMulN is not documented to work in place
    if (out.data == a.data || out.data == b.data) {
      product.data = support::workspace(launch_, extent_bytes(out));
    }
    const Descriptor shape(out);
    const std::array shapes{shape.get(), shape.get()};
    const std::array<const void*, 2> factors{a.data, b.data};
    call(&Cnnl::cnnlMulN, handle_, shapes.data(), factors.data(), 2U, shape.get(), product.data);
    copy(product, out);
  }

  // The bias is spread over the output and comes in through beta, so the sum rounds once.
  void matmul(const Op& op) const {
    const Tensor& x = op.inputs[0];
    const Tensor& w = op.inputs[1];
    const Tensor& y = op.outputs[0];
    const auto alpha = float(scalar_of(op, 0));
    const auto beta = bias_of(op) != nullptr ? float(scalar_of(op, 1)) : 0.0F;
    if (beta != 0) copy(broadcast_to(*bias_of(op), shape_of(y)), y);

    const MatmulDescriptor product;
    const auto set = [&](cnnlMatMulDescAttribute_t attribute, int32_t value) {
      call(&Cnnl::cnnlSetMatMulDescAttr, product.get(), attribute, &value, sizeof value);
    };
    set(CNNL_MATMUL_DESC_COMPUTE_TYPE, static_cast<int32_t>(CNNL_DTYPE_FLOAT));
    set(CNNL_MATMUL_ALLOW_TF32, 0);
    set(CNNL_MATMUL_DESC_TRANSA, is_contiguous(x) ? 0 : 1);
    set(CNNL_MATMUL_DESC_TRANSB, is_contiguous(w) ? 0 : 1);
    set(CNNL_MATMUL_USE_BETA, beta != 0 ? 1 : 0);
    const Descriptor left(is_contiguous(x) ? x : transposed(x));
    const Descriptor right(is_contiguous(w) ? w : transposed(w));
    const Descriptor result(y);

    const MatmulHeuristic heuristic;
    cnnlMatMulHeuristicResult_t best = heuristic.get();
    int found = 0;
    call(&Cnnl::cnnlGetMatMulAlgoHeuristic, handle_, product.get(), left.get(), right.get(),
         result.get(), result.get(), nullptr, 1, &best, &found);
    if (found == 0) {
      fail(ANYNPU_DEVICE_ERROR, "CNNL has no algorithm for {} @ {}", describe(x), describe(w));
    }
    const MatmulAlgorithm algorithm;
    const auto [scratch, bytes] =
        workspace(&Cnnl::cnnlGetMatMulHeuristicResult, best, algorithm.get());
    call(&Cnnl::cnnlMatMul_v2, handle_, product.get(), algorithm.get(), &alpha, left.get(), x.data,
         right.get(), w.data, &beta, result.get(), y.data, scratch, bytes, result.get(), y.data);
  }

 private:
  // Asks `query` how many bytes a kernel needs, and gets them.
  template <typename Query, typename... Args>
  std::pair<void*, size_t> workspace(Query query, Args... args) const {
    size_t bytes = 0;
    call(query, args..., &bytes);
    return {support::workspace(launch_, bytes), bytes};
  }

  cnnlHandle_t handle_;
  const anynpu_call& launch_;
};

}  // namespace

std::optional<Ability> ability_for(const Op& op) {
  switch (op.kind) {
    case ANYNPU_OP_COPY:
      return copy_ability(op.inputs[0], op.outputs[0]);
    case ANYNPU_OP_ELTWISE:
      return eltwise_ability(op);
    case ANYNPU_OP_MATMUL:
      return matmul_ability(op);
    default:
      return std::nullopt;
  }
}

std::optional<Ability> alternative_for(const Op& op) {
  if (op.kind != ANYNPU_OP_COPY || ability_for(op) != kWidenByScaling) return std::nullopt;
  return kWidenByCast;
}

void run_kernel(Kernel kernel, const Op& op, cnnlHandle_t handle, const anynpu_call& launch) {
  const Launcher launcher(handle, launch);
  const Tensor& out = op.outputs[0];
  switch (kernel) {
    case Kernel::kCopy:
      return launcher.copy(op.inputs[0], out);
    case Kernel::kAdd:
      return launcher.add(op.inputs[0], scalar_of(op, 0), op.inputs[1], scalar_of(op, 1), out);
    case Kernel::kMaximum:
      return launcher.extremum(&Cnnl::cnnlGetMaximumWorkspaceSize, &Cnnl::cnnlMaximum, op);
    case Kernel::kMinimum:
      return launcher.extremum(&Cnnl::cnnlGetMinimumWorkspaceSize, &Cnnl::cnnlMinimum, op);
    case Kernel::kMultiply:
      return launcher.multiply(op.inputs[0], op.inputs[1], out);
    case Kernel::kScale:
      return launcher.scale(op.inputs[0], scalar_of(op, 0), out);
    case Kernel::kCast:
      return launcher.cast(op.inputs[0], out);
    case Kernel::kMatmul:
    case Kernel::kMatmulWithBias:
      return launcher.matmul(op);
  }
}

}  // namespace anynpu::cambricon
