// The Python module anynpu._device. Importing it changes nothing; install() claims PrivateUse1.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <pybind11/pybind11.h>

#include "anynpu/runtime.h"
#include "compat/autograd_engine.h"
#include "device/generator.h"
#include "device/kernels.h"
#include "device/memory.h"
#include "device/streams.h"

namespace anynpu::torch_ext::device {
namespace {

class DeviceHooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex index) const override { return in_use(index); }

  c10::DeviceIndex deviceCount() const override { return count(); }
  c10::DeviceIndex getCurrentDevice() const override { return resolve().index(); }
  void setCurrentDevice(c10::DeviceIndex index) const override { exchangeDevice(index); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
    return c10::impl::getDeviceGuardImpl(kType)->exchangeDevice({kType, index}).index();
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override {
    return exchangeDevice(index);
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator({kType, index});
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return new_generator({kType, index});
  }

  at::Device getDeviceFromPtr(void* data) const override { return device_holding(data); }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  at::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

void install(int home) {
  install_guard(home);
  install_allocators();
  at::RegisterPrivateUse1HooksInterface(new DeviceHooks());
  install_tensor_kernels();
  install_routed_kernels();
  install_autocast();
}

}  // namespace

PYBIND11_MODULE(_device, module) {
  module.def("install", &install);
  module.def("autograd_has_started", &compat::has_autograd_started);
  module.def("has_host_memory", &host_memory);
  // Once installed it must not ask the SDK: forked data loaders call it when they set the seed.
  module.def("device_count",
             [] { return count() > 0 ? count() : device_count(configured_plugin()); });
  module.def("device_name", [](c10::DeviceIndex index) {
    return std::string(device_info(plugin(), resolve({kType, index}).index()).name);
  });
}

}  // namespace anynpu::torch_ext::device
