#include "device/mirror.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>

#include "anynpu/staging.h"
#include "bridge.h"
#include "device/memory.h"
#include "device/streams.h"
#include "device/transfer.h"

namespace anynpu::torch_ext::device {
namespace {

// Copies start at a multiple of this, so that elements keep their alignment.
constexpr size_t kAlignment = 64;

c10::Storage storage_of(c10::DataPtr data, size_t bytes, c10::Allocator* allocator,
                        bool resizable = true) {
  return {c10::Storage::use_byte_size_t(), bytes, std::move(data), allocator, resizable};
}

size_t end_of(const at::Tensor& t) {
  return at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.itemsize(), t.storage_offset());
}

// `shift` is where the model's storage begins in the tensor's, in bytes.
void copy_layout(const at::Tensor& tensor, const at::Tensor& model, int64_t shift) {
  const int64_t offset = model.storage_offset() + (shift / static_cast<int64_t>(model.itemsize()));
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->set_sizes_and_strides(model.sizes(), model.strides(), std::max<int64_t>(offset, 0));
  if (tensor.is_conj() != model.is_conj()) impl->_set_conj(model.is_conj());
  if (tensor.is_neg() != model.is_neg()) impl->_set_neg(model.is_neg());
}

at::Tensor tensor_like(const at::Tensor& model, c10::Storage storage, int64_t shift) {
  const c10::DispatchKey key =
      storage.device_type() == at::kCPU ? c10::DispatchKey::CPU : c10::DispatchKey::PrivateUse1;
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage),
                                                         c10::DispatchKeySet(key), model.dtype());
  copy_layout(tensor, model, shift);
  if (model.unsafeGetTensorImpl()->is_wrapped_number()) {
    tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
  }
  return tensor;
}

bool same_layout(const at::Tensor& a, const at::Tensor& b) {
  return a.sizes() == b.sizes() && a.strides() == b.strides() && a.is_conj() == b.is_conj() &&
         a.is_neg() == b.is_neg();
}

// An expanded tensor's elements, once each: a device may refuse to write one twice.
at::Tensor without_repeats(at::Tensor tensor) {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.stride(dim) == 0 && tensor.size(dim) > 1) tensor = tensor.narrow(dim, 0, 1);
  }
  return tensor;
}

// Hands host-addressable bytes to the device. The CPU storage is left pointing at them.
c10::DataPtr take_data(const c10::Storage& host, c10::Device device) {
  c10::DataPtr data = host.set_data_ptr({host.mutable_data(), at::kCPU});
  data.unsafe_set_device(device);
  return data;
}

// The same for a storage that something else may still use.
c10::DataPtr share_data(const c10::Storage& host, c10::Device device) {
  return {host.mutable_data(), new c10::Storage(host),
          [](void* owner) { delete static_cast<c10::Storage*>(owner); }, device};
}

}  // namespace

size_t Mirror::Numbering::operator[](const void* key) {
  const size_t number = std::ranges::find(first_, key) - first_.begin();
  if (number == kUsualCount) return later_.try_emplace(key, number + later_.size()).first->second;
  if (number == first_.size()) first_.push_back(key);
  return number;
}

void Mirror::add(const at::Tensor& tensor, bool written) {
  const size_t number = tensor_numbers_[tensor.unsafeGetTensorImpl()];
  if (number == tensors_.size()) {
    const size_t storage = storage_numbers_[tensor.storage().unsafeGetStorageImpl()];
    if (storage == storages_.size()) storages_.push_back({.device = tensor.storage()});
    tensors_.push_back({.device = tensor, .storage = storage});
  }
  TensorPair& pair = tensors_[number];
  pair.written |= written;
  storages_[pair.storage].written |= written;
}

void Mirror::open() {
  if (host_memory()) {
    for (StoragePair& pair : storages_) {
      void* data = pair.written ? pair.device.mutable_data() : pair.device.data_ptr().get();
      pair.host = storage_of({data, at::kCPU}, pair.device.nbytes(), c10::GetCPUAllocator(),
                             pair.device.resizable());
    }
  } else {
    download();
  }
  for (TensorPair& pair : tensors_) {
    const StoragePair& storage = storages_[pair.storage];
    pair.host = tensor_like(pair.device, storage.host, -static_cast<int64_t>(storage.begin));
  }
}

void Mirror::download() {
  for (const TensorPair& pair : tensors_) {
    if (pair.device.numel() == 0) continue;
    StoragePair& storage = storages_[pair.storage];
    const size_t start = pair.device.storage_offset() * pair.device.itemsize();
    const size_t begin = start - (start % kAlignment);
    storage.begin = storage.end == 0 ? begin : std::min(storage.begin, begin);
    storage.end = std::max(storage.end, end_of(pair.device));
    TORCH_CHECK(storage.end <= storage.device.nbytes(), "a tensor needs ", storage.end,
                " bytes, but its storage has ", storage.device.nbytes());
  }
  c10::Allocator* allocator = c10::GetCPUAllocator();
  for (StoragePair& pair : storages_) {
    const size_t bytes = pair.end - pair.begin;
    pair.host = storage_of(allocator->allocate(bytes), bytes, allocator);
  }
  const Context context = context_for(device_);
  copy_and_wait(context, [&] {
    for (const StoragePair& pair : storages_) {
      if (pair.end == 0) continue;
      const auto* from = static_cast<const std::byte*>(pair.device.data()) + pair.begin;
      copy_bytes(context, pair.host.mutable_data(), from, pair.host.nbytes(),
                 ANYNPU_DEVICE_TO_HOST);
    }
  });
}

const at::Tensor& Mirror::twin_of(const at::Tensor& tensor) {
  return tensors_[tensor_numbers_[tensor.unsafeGetTensorImpl()]].host;
}

void Mirror::close() {
  // A kernel that resizes a result gives the twin's storage new memory.
  for (const StoragePair& pair : storages_) {
    if (host_memory() && pair.written && pair.host.data() != pair.device.data()) {
      pair.device.set_data_ptr_noswap(take_data(pair.host, device_));
      pair.device.set_nbytes(pair.host.nbytes());
    }
  }
  for (const TensorPair& pair : tensors_) {
    if (pair.written) write_back(pair);
  }
}

void Mirror::write_back(const TensorPair& pair) {
  const auto& [tensor, twin, number, written] = pair;
  if (!twin.storage().is_alias_of(storages_[number].host)) {
    const StoragePair& replacement = pair_for_result(twin);
    tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(replacement.device);
    copy_layout(tensor, twin, static_cast<int64_t>(replacement.begin));
    return;
  }
  if (!same_layout(tensor, twin)) {
    const int64_t elements = tensor.storage_offset() - twin.storage_offset();
    const size_t shift = elements * tensor.itemsize();
    const size_t needed = twin.numel() > 0 ? end_of(twin) + shift : 0;
    if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
    copy_layout(tensor, twin, static_cast<int64_t>(shift));
  }
  if (!host_memory()) transfer(without_repeats(tensor), without_repeats(twin));
}

const Mirror::StoragePair& Mirror::pair_for_result(const at::Tensor& result) {
  const c10::Storage& host = result.storage();
  for (const StoragePair& pair : storages_) {
    if (pair.host.is_alias_of(host)) return pair;
  }
  const size_t bytes = host.nbytes();
  c10::DataPtr data;
  if (host_memory()) {
    const bool unshared = result.use_count() == 1 && host.use_count() == 1;
    data = unshared ? take_data(host, device_) : share_data(host, device_);
  } else {
    data = device_allocator()->allocate(bytes);
    copy_and_wait(context_for(device_), data.get(), host.data(), bytes, ANYNPU_HOST_TO_DEVICE);
  }
  storages_.push_back(
      {.device = storage_of(std::move(data), bytes, device_allocator()), .host = host});
  return storages_.back();
}

at::Tensor Mirror::adopt(const at::Tensor& result) {
  for (const TensorPair& pair : tensors_) {
    if (pair.host.is_same(result)) return pair.device;
  }
  TORCH_CHECK_NOT_IMPLEMENTED(
      result.layout() == at::kStrided && !result.is_quantized() && !result.is_nested(),
      "the npu device holds only dense tensors, but this op returns a ",
      result.is_nested() ? "nested tensor" : result.toString());
  if (result._is_zerotensor()) return adopt(result.clone());
  const StoragePair& storage = pair_for_result(result);
  return tensor_like(result, storage.device, static_cast<int64_t>(storage.begin));
}

}  // namespace anynpu::torch_ext::device
