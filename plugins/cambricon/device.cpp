#include "plugins/cambricon/device.h"

#include <map>
#include <memory>

#include "plugins/cambricon/known_answers.h"
#include "plugins/cambricon/tables.h"

namespace anynpu::cambricon {

Device::Device(int index) : abilities_(prove_abilities(index, handle_.get())) {}

Device& Device::current() {
  struct Devices {
    std::mutex mutex;
    std::map<int, std::unique_ptr<Device>> started;
  };
  static auto* const devices = new Devices;  // CNNL may be gone by the time of exit
  const int index = current_device();
  const std::scoped_lock lock(devices->mutex);
  auto& device = devices->started[index];
  if (!device) device.reset(new Device(index));
  return *device;
}

std::optional<Kernel> Device::kernel_for(const Op& op) const {
  for (const auto candidate : {ability_for, alternative_for}) {
    const auto ability = candidate(op);
    if (ability && abilities_.contains(*ability)) return ability->kernel;
  }
  return std::nullopt;
}

bool Device::supports(const Op& op) const { return kernel_for(op).has_value(); }

void Device::launch(const Op& op, const anynpu_call& launch) {
  const auto kernel = kernel_for(op);
  if (!kernel) fail(ANYNPU_UNSUPPORTED, "CNNL has no kernel for this op");
  const std::scoped_lock lock(mutex_);
  call(&Cnnl::cnnlSetQueue, handle_.get(), launch.stream);
  run_kernel(*kernel, op, handle_.get(), launch);
}

namespace {

bool supports(const Op* op) {
  if (!ability_for(*op)) return false;
  try {
    return Device::current().supports(*op);
  } catch (const Error& error) {
    // "No" would hide a broken device behind the host route; launch() can say what is wrong.
    support::log(ANYNPU_LOG_WARNING, error.what());
    return true;
  }
}

void launch(const Op* op, const anynpu_call* call) { Device::current().launch(*op, *call); }

}  // namespace

const anynpu_ops_table kOpsTable{.size = sizeof(anynpu_ops_table),
                                 .supports = support::guarded_query<supports>,
                                 .launch = support::guarded<launch>};

}  // namespace anynpu::cambricon
