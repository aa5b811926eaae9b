// Each file in this folder adds one part of anynpu._C.
#pragma once

#include <pybind11/pybind11.h>

namespace anynpu::torch_ext {

void bind_core(pybind11::module_& module);
void bind_device_owner(pybind11::module_& module);
void bind_doctor(pybind11::module_& module);
void bind_graph(pybind11::module_& module);
void bind_replay(pybind11::module_& module);
void bind_backend(pybind11::module_& module);

}  // namespace anynpu::torch_ext
