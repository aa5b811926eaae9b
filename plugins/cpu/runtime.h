#pragma once

#include "anynpu/plugin.h"

namespace anynpu::cpu {

// Reads the `devices` option.
void start_runtime();
const anynpu_runtime_table& runtime_table();

}  // namespace anynpu::cpu
