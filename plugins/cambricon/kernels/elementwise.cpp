// COPY and ELTWISE.
#include <algorithm>
#include <climits>
#include <ranges>

#include "plugins/cambricon/kernels/kernels.h"

namespace anynpu::cambricon {
namespace {

using OpTensorDescriptor = SdkHandle<cnnlOpTensorDescriptor_t, &Cnnl::cnnlCreateOpTensorDescriptor,
                                     &Cnnl::cnnlDestroyOpTensorDescriptor>;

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

// Within one type, or between float32 and a half type.
bool can_scale(const Tensor& from, const Tensor& to) {
  return is_real(from.dtype) && is_real(to.dtype) && is_contiguous(from) && is_contiguous(to) &&
         (from.dtype == to.dtype || !is_half(from.dtype) || !is_half(to.dtype));
}

// There the MLU300 turns infinity into the largest float16, and has a cast for the purpose.
bool scaling_loses_infinity(const Tensor& from, const Tensor& to) {
  return neuware().is_mlu300 && from.dtype == ANYNPU_FLOAT16 && to.dtype == ANYNPU_FLOAT32;
}

// On the MLU300, neither side of a strided copy may span more than INT_MAX elements. Returns the
// dim that adds most to a span beyond that.
std::optional<int> dim_to_split(const Tensor& from, const Tensor& to) {
  const Tensor& wider = extent_bytes(from) > extent_bytes(to) ? from : to;
  if (extent_bytes(wider) / size_of(wider.dtype) <= INT_MAX) return std::nullopt;
  const auto span = [&](int d) { return (wider.shape[d] - 1) * wider.strides[d]; };
  return std::ranges::max(std::views::iota(0, wider.dims), {}, span);
}

void add(const Tensor& a, double alpha, const Tensor& b, double beta, const Tensor& out,
         const CnnlLaunch& launch) {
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
  const auto [scratch, bytes] = launch.workspace(&Cnnl::cnnlGetOpTensorWorkspaceSize, launch.handle,
                                                 left.get(), right.get(), result.get());
  call(&Cnnl::cnnlOpTensor, launch.handle, addition.get(), factor(0), left.get(), a.data, factor(1),
       right.get(), b.data, scratch, bytes, factor(2), result.get(), out.data);
}

// Most values of CNNL's cast enum are not public, but its add takes mixed types. Adding -0 in the
// output's type changes no value.
void scale(const Tensor& from, double factor, const Tensor& to, const CnnlLaunch& launch) {
  const size_t bytes = size_of(to.dtype);
  auto* zero = static_cast<std::byte*>(support::workspace(launch.lent, bytes));
  call(&Cnrt::cnrtMemsetAsync, zero, 0, bytes - 1, launch.lent.stream);
  call(&Cnrt::cnrtMemsetAsync, zero + bytes - 1, 0x80, size_t{1}, launch.lent.stream);
  add(from, factor, broadcast_to(contiguous_tensor(zero, to.dtype, {}), shape_of(to)), 1, to,
      launch);
}

void cast(const Tensor& half, const Tensor& wide, const CnnlLaunch& launch) {
  const Descriptor source(half);
  const Descriptor target(wide);
  call(&Cnnl::cnnlCastDataType, launch.handle, source.get(), half.data, CNNL_CAST_HALF_TO_FLOAT_INF,
       target.get(), wide.data);
}

template <typename Size, typename Function>
void extremum(Size size, Function function, const Op& op, const CnnlLaunch& launch) {
  const Descriptor left(unbroadcast(op.inputs[0]));
  const Descriptor right(unbroadcast(op.inputs[1]));
  const Descriptor result(op.outputs[0]);
  const auto [scratch, bytes] = launch.workspace(size, launch.handle, result.get());
  call(function, launch.handle, left.get(), op.inputs[0].data, right.get(), op.inputs[1].data,
       result.get(), op.outputs[0].data, scratch, bytes);
}

void multiply(const Tensor& a, const Tensor& b, const Tensor& out, const CnnlLaunch& launch) {
  Tensor product = out;  // cnnlMulN is not documented to work in place
  if (out.data == a.data || out.data == b.data) {
    product.data = support::workspace(launch.lent, extent_bytes(out));
  }
  const Descriptor shape(out);
  const std::array shapes{shape.get(), shape.get()};
  const std::array<const void*, 2> factors{a.data, b.data};
  call(&Cnnl::cnnlMulN, launch.handle, shapes.data(), factors.data(), 2U, shape.get(),
       product.data);
  copy_tensor(product, out, launch);
}

}  // namespace

void copy_tensor(const Tensor& from, const Tensor& to, const CnnlLaunch& launch) {
  if (is_contiguous(from) && is_contiguous(to)) {
    if (from.data == to.data) return;
    return call(&Cnrt::cnrtMemcpyAsync_V3, to.data, from.data, extent_bytes(to), launch.lent.stream,
                cnrtMemcpyDevToDev);
  }
  if (const auto dim = dim_to_split(from, to)) {
    const int64_t half = to.shape[*dim] / 2;
    const int64_t rest = to.shape[*dim] - half;
    copy_tensor(slice(from, *dim, 0, half), slice(to, *dim, 0, half), launch);
    return copy_tensor(slice(from, *dim, half, rest), slice(to, *dim, half, rest), launch);
  }
  const Descriptor source(from, *storage_type(to.dtype));
  const Descriptor target(to, *storage_type(to.dtype));
  const auto [scratch, bytes] =
      launch.workspace(&Cnnl::cnnlGetCopyWorkspaceSize, launch.handle, source.get(), target.get());
  call(&Cnnl::cnnlCopy_v2, launch.handle, source.get(), from.data, target.get(), to.data, scratch,
       bytes);
}

bool supports_copy(const Op& op) {
  const Tensor& from = op.inputs[0];
  const Tensor& to = op.outputs[0];
  if (from.dtype == to.dtype) return storage_type(to.dtype).has_value();
  return can_scale(from, to) && (!scaling_loses_infinity(from, to) || neuware().cnnlCastDataType);
}

void run_copy(const Op& op, const anynpu_call& lent) {
  const CnnlLaunch launch(lent);
  const Tensor& from = op.inputs[0];
  const Tensor& to = op.outputs[0];
  if (from.dtype == to.dtype) return copy_tensor(from, to, launch);
  if (scaling_loses_infinity(from, to)) return cast(from, to, launch);
  scale(from, 1, to, launch);
}

bool supports_eltwise(const Op& op) {
  const Tensor& a = op.inputs[0];
  const Tensor& out = op.outputs[0];
  if (op.input_count == 1 && op.reduce == ANYNPU_SUM) {
    return can_scale(a, out) && !scaling_loses_infinity(a, out);
  }
  const bool has_type = is_real(a.dtype) || (a.dtype == ANYNPU_INT32 && op.scalar_count == 0);
  if (op.input_count != 2 || a.dtype != out.dtype || !has_type) return false;
  const Tensor& b = op.inputs[1];
  switch (op.reduce) {
    case ANYNPU_SUM:
    case ANYNPU_MAX:
      return fit_elementwise(a, b);
    case ANYNPU_MIN:
      return fit_elementwise(a, b) && neuware().cnnlMinimum &&
             neuware().cnnlGetMinimumWorkspaceSize;
    case ANYNPU_PRODUCT:
      return is_contiguous(a) && is_contiguous(b) && neuware().cnnlMulN &&
             a.dtype == ANYNPU_FLOAT32;
    default:
      return false;
  }
}

void run_eltwise(const Op& op, const anynpu_call& lent) {
  const CnnlLaunch launch(lent);
  const Tensor& a = op.inputs[0];
  const Tensor& out = op.outputs[0];
  if (op.input_count == 1) return scale(a, scalar_of(op, 0), out, launch);
  switch (op.reduce) {
    case ANYNPU_MAX:
      return extremum(&Cnnl::cnnlGetMaximumWorkspaceSize, &Cnnl::cnnlMaximum, op, launch);
    case ANYNPU_MIN:
      return extremum(&Cnnl::cnnlGetMinimumWorkspaceSize, &Cnnl::cnnlMinimum, op, launch);
    case ANYNPU_PRODUCT:
      return multiply(a, op.inputs[1], out, launch);
    default:
      return add(a, scalar_of(op, 0), op.inputs[1], scalar_of(op, 1), out, launch);
  }
}

}  // namespace anynpu::cambricon
