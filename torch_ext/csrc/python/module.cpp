#include "python/bindings.h"

// NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11's own signature
PYBIND11_MODULE(_C, module) {
  using namespace anynpu::torch_ext;
  bind_core(module);
  bind_device_owner(module);
  bind_doctor(module);
  bind_graph(module);
  bind_replay(module);
  bind_backend(module);
}
