// A device's share of the plugin's state, and the calling thread's current device.
#pragma once

#include <atomic>
#include <mutex>

#include "plugins/ascend/sdk/sdk.h"

namespace anynpu::ascend {

// Lives as long as the process.
class Device {
 public:
  static Device& at(int32_t index);
  static Device& current();
  // -1 while the calling thread has none.
  static int32_t current_index();

  explicit Device(int32_t index) : index_(index) {}

  // Gives the calling thread the device's default context, which other libraries share.
  void make_current();

  std::timed_mutex comm_setup;  // HCCL can't set up two communicators on one device at once
  // On a chip that allows only one, the communicator that runs the fused ops.
  std::atomic<const anynpu_comm*> fused_comm = nullptr;

 private:
  int32_t index_;
  std::mutex mutex_;
  aclrtContext context_ = nullptr;
  bool is_configured_ = false;
};

// The thread's context is restored afterwards, since other libraries cache it.
std::optional<aclrtContext> enter_device(Device& device);
void restore_context(aclrtContext context);
using DeviceScope = sdk::DeviceScope<aclrtContext, enter_device, restore_context>;

}  // namespace anynpu::ascend
