// How the fused ops reach a process group, without c10d's headers.
#pragma once

#include <ATen/core/TensorBase.h>

#include <string>

#include "anynpu/types.h"

namespace anynpu::torch_ext {

struct GroupPlace {
  int rank;
  int size;
  std::string name;  // as registered with c10d, also for the default group
};

// `name` is a process group's name, or "" for the default group. Both functions throw if there is
// no such group; run_in_group() also if its backend is not anynpu.
GroupPlace place_in_group(const std::string& name);

// Runs a fused op after the group's earlier collectives. On return the outputs are complete, or
// ordered on the device's current stream. `tensors` are all that the op refers to.
void run_in_group(const std::string& name, const Op& op, c10::ArrayRef<at::TensorBase> tensors);

// Offers the peers a fused op, as Group::offer() does, after the group's earlier collectives. False
// if the backend is not anynpu.
bool offer_in_group(const std::string& name, uint64_t key, c10::Device device);

}  // namespace anynpu::torch_ext
