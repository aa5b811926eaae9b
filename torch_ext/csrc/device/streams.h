// The current device and stream of each thread, and PyTorch's guard over them.
#pragma once

#include <c10/core/Stream.h>

#include "anynpu/registry.h"

namespace anynpu::torch_ext::device {

inline constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;

// Threads start on the device `home`.
void install_guard(int home);

const Plugin& plugin();
inline bool host_memory() { return plugin().has(ANYNPU_HOST_MEMORY); }

c10::DeviceIndex count();
c10::DeviceIndex home_index();
// Throws for an index out of range; no index means the current device.
c10::Device resolve(c10::Device device = kType);
// Whether any stream was created on the device.
bool in_use(c10::DeviceIndex index);

c10::Stream current_stream(c10::Device device);
anynpu_stream* handle_of(c10::Stream stream);

}  // namespace anynpu::torch_ext::device
