#include "plugins/cambricon/kernels/cnnl.h"

#include <vector>

namespace anynpu::cambricon {
namespace {

cnnlDataType_t arithmetic_type(anynpu_dtype dtype) {
  if (is_half(dtype)) return dtype == ANYNPU_FLOAT16 ? CNNL_DTYPE_HALF : CNNL_DTYPE_BFLOAT16;
  return dtype == ANYNPU_FLOAT32 ? CNNL_DTYPE_FLOAT : CNNL_DTYPE_INT32;
}

}  // namespace

bool is_real(anynpu_dtype dtype) {
  return dtype == ANYNPU_FLOAT32 || dtype == ANYNPU_FLOAT16 ||
         (dtype == ANYNPU_BFLOAT16 && neuware().has_bfloat16);
}

Descriptor::Descriptor(const Tensor& tensor) : Descriptor(tensor, arithmetic_type(tensor.dtype)) {}

Descriptor::Descriptor(Tensor tensor, cnnlDataType_t type) {
  // CNNL has no tensors without dims, and looks at the strides of extents of 1.
  if (tensor.dims == 0) tensor = contiguous_tensor(tensor.data, tensor.dtype, {1});
  if (is_contiguous(tensor)) tensor = contiguous_tensor(nullptr, tensor.dtype, shape_of(tensor));
  call(&Cnnl::cnnlSetTensorDescriptorEx_v2, get(), CNNL_LAYOUT_ARRAY, type, tensor.dims,
       +tensor.shape, +tensor.strides);
}

CnnlLaunch::CnnlLaunch(const anynpu_call& lent) : lent(lent) {
  struct DeviceHandle {
    std::mutex mutex;
    cnnlHandle_t handle = nullptr;
  };
  // Never destroyed: CNNL may be gone by the time of exit.
  static auto* const by_device = new std::vector<DeviceHandle>(neuware().device_count);
  DeviceHandle& shared = by_device->at(current_device());
  lock_ = std::unique_lock(shared.mutex);
  if (shared.handle == nullptr) call(&Cnnl::cnnlCreate, &shared.handle);
  handle = shared.handle;
  call(&Cnnl::cnnlSetQueue, handle, lent.stream);
}

}  // namespace anynpu::cambricon
