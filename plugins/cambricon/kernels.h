// The ABI's local ops as CNNL calls.
#pragma once

#include <optional>

#include "anynpu/types.h"
#include "plugins/cambricon/neuware.h"

namespace anynpu::cambricon {

enum class Kernel {
  kCopy,
  kAdd,
  kMaximum,
  kMinimum,
  kMultiply,
  kScale,    // one input, times a coefficient
  kConvert,  // the same, between float32 and a half type
  kMatmul,
};

// What a device must be able to do for an op. For kConvert, `dtype` is the half type.
struct Ability {
  Kernel kernel;
  anynpu_dtype dtype;

  auto operator<=>(const Ability&) const = default;
};

// Nothing if no CNNL call gives exactly what the ABI promises.
std::optional<Ability> ability_for(const Op& op);

// The handle is bound to the call's queue.
void run_kernel(Kernel kernel, const Op& op, cnnlHandle_t handle, const anynpu_call& launch);

}  // namespace anynpu::cambricon
