// The plugin's tables.
#pragma once

#include <string>

#include "anynpu/plugin.h"

namespace anynpu::ascend {

extern const anynpu_runtime_table kRuntimeTable;
extern const anynpu_comm_table kCommTable;
extern const anynpu_graph_table kGraphTable;

// Where graphs run, for people to read.
std::string describe_graph_engine();

}  // namespace anynpu::ascend
