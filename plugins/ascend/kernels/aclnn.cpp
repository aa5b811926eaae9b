#include "plugins/ascend/kernels/aclnn.h"

#include <cstring>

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

Tensor constant(const anynpu_call& call, anynpu_dtype dtype, Scalar value) {
  const Tensor tensor = workspace_tensor(call, dtype, {});
  run_operator(ACLNN(InplaceFillScalar), call, tensor, value);
  return tensor;
}

template <auto Destroy, typename Handle>
Handle* Descriptors::own(Handle* handle, std::string_view creator) {
  if (handle == nullptr) throw null_error(creator);
  owned_.emplace_back(
      handle, [](void* owned) { call_acl(cann().nnopbase.*Destroy, static_cast<Handle*>(owned)); });
  return handle;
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
  return own<&Nnopbase::aclDestroyTensor>(descriptor, "aclCreateTensor");
}

aclScalar* Descriptors::argument(Scalar scalar) {
  return own<&Nnopbase::aclDestroyScalar>(
      cann().nnopbase.aclCreateScalar(&scalar.bits, acl_type(scalar.dtype)), "aclCreateScalar");
}

aclIntArray* Descriptors::argument(Axis axis) {
  return own<&Nnopbase::aclDestroyIntArray>(cann().nnopbase.aclCreateIntArray(&axis.index, 1),
                                            "aclCreateIntArray");
}

void Descriptors::release() {
  for (sdk::Owned<void*>& descriptor : owned_) descriptor.reset();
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
