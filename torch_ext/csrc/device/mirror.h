// Shows device tensors to a CPU kernel, and takes its writes and results back.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <unordered_map>

namespace anynpu::torch_ext::device {

// The mirror of one op call. A CPU twin has its tensor's strides and flags, and twins share
// storage as their tensors do, so the kernel's overlap checks hold. With host-addressable memory
// the twins point at the device's own bytes; otherwise they hold a copy.
class Mirror {
 public:
  explicit Mirror(c10::Device device) : device_(device) {}

  // First add every tensor, then open(), call the kernel on the twins, and close().
  void add(const at::Tensor& tensor, bool written);
  void open();
  [[nodiscard]] const at::Tensor& twin_of(const at::Tensor& tensor);
  void close();

  // The device tensor for one of the kernel's results.
  at::Tensor adopt(const at::Tensor& result);

 private:
  struct StoragePair {
    c10::Storage device;
    c10::Storage host;
    size_t begin = 0;  // the bytes of the device storage that the host one shows
    size_t end = 0;
    bool written = false;
  };
  struct TensorPair {
    at::Tensor device;
    at::Tensor host;
    size_t storage = 0;
    bool written = false;
  };
  static constexpr size_t kUsualCount = 8;

  // Numbers keys as they first come. Optimizers pass thousands, and most ops two or three.
  class Numbering {
   public:
    size_t operator[](const void* key);

   private:
    c10::SmallVector<const void*, kUsualCount> first_;
    std::unordered_map<const void*, size_t> later_;
  };

  void download();
  void write_back(const TensorPair& pair);
  const StoragePair& pair_for_result(const at::Tensor& result);

  c10::Device device_;
  c10::SmallVector<StoragePair, kUsualCount> storages_;
  c10::SmallVector<TensorPair, kUsualCount> tensors_;
  Numbering storage_numbers_;
  Numbering tensor_numbers_;
};

}  // namespace anynpu::torch_ext::device
