#include "plugins/ascend/ops/aclnn.h"

#include <cstring>

#include "plugins/ascend/cleanup.h"

namespace anynpu::ascend {
namespace {

constexpr uintptr_t kDataAlignment = 32;

}  // namespace

bool is_arithmetic(anynpu_dtype dtype) {
  switch (dtype) {
    case ANYNPU_BOOL:
    case ANYNPU_UINT8:
    case ANYNPU_INT8:
    case ANYNPU_INT16:
    case ANYNPU_INT32:
    case ANYNPU_INT64:
    case ANYNPU_FLOAT16:
    case ANYNPU_FLOAT32:
    case ANYNPU_FLOAT64:
      return true;
    case ANYNPU_BFLOAT16:
      return cann().chip.bfloat16;
    default:
      return false;
  }
}

aclDataType acl_type(anynpu_dtype dtype) {
  switch (dtype) {
    case ANYNPU_BOOL:
      return ACL_BOOL;
    case ANYNPU_UINT8:
      return ACL_UINT8;
    case ANYNPU_INT8:
      return ACL_INT8;
    case ANYNPU_INT16:
      return ACL_INT16;
    case ANYNPU_INT32:
      return ACL_INT32;
    case ANYNPU_INT64:
      return ACL_INT64;
    case ANYNPU_FLOAT16:
      return ACL_FLOAT16;
    case ANYNPU_BFLOAT16:
      return ACL_BF16;
    case ANYNPU_FLOAT32:
      return ACL_FLOAT;
    case ANYNPU_FLOAT64:
      return ACL_DOUBLE;
    case ANYNPU_FLOAT8_E4M3FN:
      return ACL_FLOAT8_E4M3FN;
    case ANYNPU_FLOAT8_E8M0:
      return ACL_FLOAT8_E8M0;
    case ANYNPU_FLOAT4_E2M1_X2:
      return ACL_FLOAT4_E2M1;
    default:
      fail(ANYNPU_UNSUPPORTED, "aclnn is not used for {}", name_of(dtype));
  }
}

Scalar Scalar::of(anynpu_dtype dtype, const void* value) {
  Scalar scalar{.dtype = dtype, .bits = 0};
  std::memcpy(&scalar.bits, value, size_of(dtype));
  return scalar;
}

Tensor as_type(Tensor tensor, anynpu_dtype dtype) {
  tensor.dtype = dtype;
  return tensor;
}

Tensor workspace_tensor(const anynpu_call& call, anynpu_dtype dtype,
                        std::span<const int64_t> shape) {
  Tensor tensor = contiguous_tensor(nullptr, dtype, shape);
  tensor.data = support::workspace(call, extent_bytes(tensor));
  return tensor;
}

Tensor constant(const anynpu_call& call, anynpu_dtype dtype, Scalar value) {
  const Tensor tensor = workspace_tensor(call, dtype, {});
  run_operator(ACLNN(InplaceFillScalar), call, tensor, value);
  return tensor;
}

aclTensor* Descriptors::argument(const Tensor& tensor) {
  // Operators recognise plain layouts by their strides, also along dims of length 1.
  Tensor view = is_contiguous(tensor)
                    ? contiguous_tensor(tensor.data, tensor.dtype, shape_of(tensor))
                    : tensor;
  if (view.dims == 0) view = contiguous_tensor(view.data, view.dtype, {1});

  // The storage must be aligned, so it starts a little before the view.
  const auto address = reinterpret_cast<uintptr_t>(view.data);
  const size_t lead = address % kDataAlignment;
  auto offset = static_cast<int64_t>(lead / size_of(view.dtype));
  auto storage = offset + static_cast<int64_t>(extent_bytes(view) / size_of(view.dtype));
  if (view.dtype == ANYNPU_FLOAT4_E2M1_X2) {  // aclnn counts values, not bytes
    view.shape[view.dims - 1] *= 2;
    for (int d = 0; d + 1 < view.dims; ++d) view.strides[d] *= 2;
    offset *= 2;
    storage *= 2;
  }
  aclTensor* descriptor = cann().nnopbase.aclCreateTensor(
      view.shape, view.dims, acl_type(view.dtype), view.strides, offset, ACL_FORMAT_ND, &storage, 1,
      reinterpret_cast<void*>(address - lead));
  if (descriptor == nullptr) throw null_error("aclCreateTensor");
  return tensors_.emplace_back(descriptor);
}

aclScalar* Descriptors::argument(Scalar scalar) {
  aclScalar* descriptor = cann().nnopbase.aclCreateScalar(&scalar.bits, acl_type(scalar.dtype));
  if (descriptor == nullptr) throw null_error("aclCreateScalar");
  return scalars_.emplace_back(descriptor);
}

aclIntArray* Descriptors::argument(Axis axis) {
  aclIntArray* descriptor = cann().nnopbase.aclCreateIntArray(&axis.index, 1);
  if (descriptor == nullptr) throw null_error("aclCreateIntArray");
  return axes_.emplace_back(descriptor);
}

void Descriptors::release() {
  Cleanup cleanup;
  for (const aclTensor* tensor : std::exchange(tensors_, {})) {
    cleanup.run([&] { call_acl(cann().nnopbase.aclDestroyTensor, tensor); });
  }
  for (const aclScalar* scalar : std::exchange(scalars_, {})) {
    cleanup.run([&] { call_acl(cann().nnopbase.aclDestroyScalar, scalar); });
  }
  for (const aclIntArray* axis : std::exchange(axes_, {})) {
    cleanup.run([&] { call_acl(cann().nnopbase.aclDestroyIntArray, axis); });
  }
  cleanup.finish();
}

// Anything is left only while an earlier failure is on its way to the caller.
Descriptors::~Descriptors() {
  support::catch_errors([&] { release(); });
}

void execute(const OperatorLaunch& launch, aclOpExecutor* executor, uint64_t workspace_bytes,
             const anynpu_call& call) {
  void* workspace = nullptr;
  try {
    workspace = support::workspace(call, workspace_bytes);
  } catch (const Error&) {
    support::catch_errors([&] { call_acl(cann().nnopbase.aclDestroyAclOpExecutor, executor); });
    throw;
  }
  call_acl(launch, workspace, workspace_bytes, executor, call.stream);
}

}  // namespace anynpu::ascend
