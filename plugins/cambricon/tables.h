// The plugin's tables.
#pragma once

#include "anynpu/plugin.h"

namespace anynpu::cambricon {

extern const anynpu_runtime_table kRuntimeTable;
extern const anynpu_comm_table kCommTable;
extern const anynpu_ops_table kOpsTable;

}  // namespace anynpu::cambricon
