// Tells the bridge whose device the plugin serves.
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "bridge.h"
#include "python/bindings.h"

namespace py = pybind11;

namespace anynpu::torch_ext {

void bind_device_owner(py::module_& module) {
  module.def(
      "serve_device",
      [](std::string name, uintptr_t stream_function, std::vector<c10::ScalarType> emulated_dtypes,
         std::string layout_op, std::vector<int64_t> plain_layouts, std::string layout_remedy) {
        serve_device(
            {.name = std::move(name),
             .stream_handle = reinterpret_cast<void* (*)(const c10::Stream*)>(stream_function),
             .emulated_dtypes = std::move(emulated_dtypes),
             .layout_op = std::move(layout_op),
             .plain_layouts = std::move(plain_layouts),
             .layout_remedy = std::move(layout_remedy)});
      },
      py::arg("name"), py::arg("stream_function") = 0, py::arg("emulated_dtypes") = py::tuple(),
      py::arg("layout_op") = "", py::arg("plain_layouts") = py::tuple(),
      py::arg("layout_remedy") = "");
}

}  // namespace anynpu::torch_ext
