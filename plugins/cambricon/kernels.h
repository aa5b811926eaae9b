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
  kScale,  // one input times a coefficient, also between float32 and a half type
  kCast,   // float16 to float32, where kScale loses infinity
  kMatmul,
  kMatmulWithBias,
};

// One variant of a kernel, which a device has or lacks.
struct Ability {
  Kernel kernel;
  anynpu_dtype input;
  anynpu_dtype output = input;

  auto operator<=>(const Ability&) const = default;
};

inline constexpr Ability kWidenByScaling{Kernel::kScale, ANYNPU_FLOAT16, ANYNPU_FLOAT32};
inline constexpr Ability kWidenByCast{Kernel::kCast, ANYNPU_FLOAT16, ANYNPU_FLOAT32};

// Nothing if no CNNL call gives exactly what the ABI promises.
std::optional<Ability> ability_for(const Op& op);
// For a device that lacks the op's usual ability.
std::optional<Ability> alternative_for(const Op& op);

// The handle is bound to the call's queue.
void run_kernel(Kernel kernel, const Op& op, cnnlHandle_t handle, const anynpu_call& launch);

}  // namespace anynpu::cambricon
