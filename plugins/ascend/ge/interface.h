/* Between the plugin and libanynpu_ge.so. GE is a C++ API on the old libstdc++ ABI, so the code
 * that calls it is built apart, against the SDK's own headers, and only C crosses this line. */
#pragma once

#include "anynpu/plugin.h"

extern "C" {

struct anynpu_ge {
  size_t size;
  const char* (*last_error)(void);
  /* Starts GE on the device. Comes once, before the graph calls; GE ends with the process. */
  anynpu_status (*start)(int32_t device, int32_t deterministic);
  anynpu_graph_table graph;
};

__attribute__((visibility("default"))) const anynpu_ge* anynpu_get_ge(void);
}
