// The plugin's tables.
#pragma once

#include "anynpu/plugin.h"

namespace anynpu::cambricon {

extern const anynpu_runtime_table kRuntimeTable;
extern const anynpu_comm_table kCommTable;

}  // namespace anynpu::cambricon
