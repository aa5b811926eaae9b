// Calls CNNL's kernels on the ABI's tensors.
#pragma once

#include <mutex>

#include "plugins/cambricon/sdk/sdk.h"

namespace anynpu::cambricon {

// Whether the cards compute in this floating type. CNNL keeps float64 as float32.
bool is_real(anynpu_dtype dtype);

class Descriptor : public SdkHandle<cnnlTensorDescriptor_t, &Cnnl::cnnlCreateTensorDescriptor,
                                    &Cnnl::cnnlDestroyTensorDescriptor> {
 public:
  // For arithmetic, on int32 or a type that is_real() takes.
  explicit Descriptor(const Tensor& tensor);
  Descriptor(Tensor tensor, cnnlDataType_t type);
};

// The current device's CNNL handle, which is bound to the call's queue while this lives.
class CnnlLaunch {
 public:
  explicit CnnlLaunch(const anynpu_call& lent);

  // Asks `query` how many bytes a kernel needs, and gets them.
  template <typename Query, typename... Args>
  std::pair<void*, size_t> workspace(Query query, Args... args) const {
    size_t bytes = 0;
    call(query, args..., &bytes);
    return {support::workspace(lent, bytes), bytes};
  }

  const anynpu_call& lent;
  cnnlHandle_t handle = nullptr;

 private:
  std::unique_lock<std::mutex> lock_;
};

}  // namespace anynpu::cambricon
