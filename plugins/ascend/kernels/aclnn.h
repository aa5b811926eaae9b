// Calls aclnn operators on the ABI's tensors.
#pragma once

#include <optional>
#include <vector>

#include "anynpu/plugin_support.h"
#include "plugins/ascend/sdk/sdk.h"

// The two functions of an operator, as the first arguments of run_operator.
#define ACLNN(name) cann().opapi.aclnn##name##GetWorkspaceSize, cann().opapi.aclnn##name

namespace anynpu::ascend {

// Whether this chip's general operators compute on the type.
bool is_arithmetic(anynpu_dtype dtype);

aclDataType acl_type(anynpu_dtype dtype);

// One element in host memory.
struct Scalar {
  static Scalar of(anynpu_dtype dtype, const void* value);
  static Scalar of(double value) { return of(ANYNPU_FLOAT64, &value); }

  anynpu_dtype dtype;
  uint64_t bits;
};

// The dim along which an operator reduces.
struct Axis {
  int64_t index;
};

Tensor as_type(Tensor tensor, anynpu_dtype dtype);

using support::workspace_tensor;

// One element on the device. Unlike a scalar argument, no operator rounds it or tests it for 1.
Tensor constant(const anynpu_call& call, anynpu_dtype dtype, Scalar value);

// The descriptors of one operator call.
class Descriptors {
 public:
  aclTensor* argument(const Tensor& tensor);
  aclTensor* argument(const Tensor* optional) {
    return optional != nullptr ? argument(*optional) : nullptr;
  }
  aclScalar* argument(Scalar scalar);
  aclIntArray* argument(Axis axis);
  template <typename Plain>
    requires std::is_scalar_v<Plain>
  Plain argument(Plain value) {
    return value;
  }

  // As the destructor, but reports a failure.
  void release();

 private:
  template <auto Destroy, typename Handle>
  Handle* own(Handle* handle, std::string_view creator);

  std::vector<sdk::Owned<void*>> owned_;
};

using OperatorLaunch = decltype(Opapi::aclnnAdd);

// Queues a planned call, which frees the executor.
void execute(const OperatorLaunch& launch, aclOpExecutor* executor, uint64_t workspace_bytes,
             const anynpu_call& call);

// Plans and queues an operator. Tensors and scalars among the arguments become descriptors.
template <typename Plan, typename... Args>
void run_operator(const Plan& plan, const OperatorLaunch& launch, const anynpu_call& call,
                  const Args&... args) {
  Descriptors descriptors;
  uint64_t workspace_bytes = 0;
  aclOpExecutor* executor = nullptr;
  call_acl(plan, descriptors.argument(args)..., &workspace_bytes, &executor);
  execute(launch, executor, workspace_bytes, call);
  descriptors.release();
}

}  // namespace anynpu::ascend
