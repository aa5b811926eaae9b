// Random number generators whose whole state is a seed and an offset, as DTensor expects.
#pragma once

#include <ATen/core/Generator.h>

#include <optional>

namespace anynpu::torch_ext::device {

at::Generator new_generator(c10::Device device);
const at::Generator& default_generator(c10::Device device);

// Advances the given generator, or else the device's, and returns the CPU generator that serves
// one op. Its numbers depend on nothing but the seed and the offset.
at::Generator draw_cpu_generator(const std::optional<at::Generator>& given, c10::Device device);

}  // namespace anynpu::torch_ext::device
