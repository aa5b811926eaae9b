// Config, plugins, statistics and dumps.
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "anynpu/dump.h"
#include "anynpu/registry.h"
#include "anynpu/stats.h"
#include "python/bindings.h"

namespace py = pybind11;

namespace anynpu::torch_ext {
namespace {

// Messages quote file names and config text, which need not be UTF-8.
void set_python_error(const Error& error) {
  const std::string text = error.what();
  const auto message = py::reinterpret_steal<py::object>(
      PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
  py::set_error(error.status() == ANYNPU_INVALID_ARGUMENT ? PyExc_ValueError : PyExc_RuntimeError,
                message);
}

py::dict stats_by_route() {
  py::dict result;
  for (const auto& [name, counts] : stats()) {
    py::dict routes;
    for (size_t i = 0; i < counts.size(); ++i) routes[py::str(kRouteNames.at(i))] = counts.at(i);
    result[py::str(name)] = routes;
  }
  return result;
}

}  // namespace

void bind_core(py::module_& module) {
  py::register_local_exception_translator([](std::exception_ptr failure) {
    try {
      std::rethrow_exception(std::move(failure));
    } catch (const Error& error) {
      set_python_error(error);
    }
  });

  py::class_<Plugin>(module, "Plugin")
      .def_readonly("name", &Plugin::name)
      .def_readonly("library", &Plugin::library)
      .def_property_readonly("description", [](const Plugin& self) { return self.abi.describe(); })
      .def_property_readonly("device_count", &device_count)
      .def_property_readonly("host_memory",
                             [](const Plugin& self) { return self.has(ANYNPU_HOST_MEMORY); })
      .def("__repr__", [](const Plugin& self) { return std::format("<plugin {}>", self.name); });

  module.def("configure", &configure, py::arg("path"),
             "Chooses the YAML config. It wins over ANYNPU_CONFIG.");
  module.def(
      "plugin", []() -> const Plugin& { return load_plugin(active_config().plugin.value); },
      py::return_value_policy::reference, "Loads the configured plugin, or raises why it can't.");
  module.def("stats", &stats_by_route, "Counts each op's and collective's calls by route.");
  module.def("reset_stats", &reset_stats, "Sets all counts to zero.");

  module.def("start_dump", [](std::filesystem::path dir, std::vector<std::string> ops, bool tensors,
                              int64_t max_mib) {
    start_dump(DumpConfig{std::move(dir), std::move(ops), tensors, max_mib});
  });
  module.def("stop_dump", &stop_dump);
}

}  // namespace anynpu::torch_ext
