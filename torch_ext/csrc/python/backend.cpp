// The torch.distributed backend, and what it needs from Python.
#include "backend/backend.h"

#include <pybind11/chrono.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "bridge.h"
#include "python/bindings.h"

namespace py = pybind11;

namespace anynpu::torch_ext {
namespace {

c10::intrusive_ptr<c10d::Backend> make_gloo(const c10::intrusive_ptr<c10d::Store>& store,
                                            const std::string& prefix, int rank, int size,
                                            Milliseconds timeout) {
  const py::gil_scoped_acquire gil;
  return py::module_::import("anynpu._backend")
      .attr("make_gloo")(store, prefix, rank, size, timeout)
      .cast<c10::intrusive_ptr<c10d::Backend>>();
}

bool is_device_enabled() {
  const py::gil_scoped_acquire gil;
  return py::module_::import("anynpu._enable").attr("is_enabled")().cast<bool>();
}

// Only Python's main thread runs handlers, and the others must not queue for the GIL.
std::atomic<unsigned long> main_thread = 0;

std::exception_ptr run_signal_handlers() {
  if (PyThread_get_thread_ident() != main_thread) return nullptr;
  const py::gil_scoped_acquire gil;
  return PyErr_CheckSignals() == 0 ? nullptr : std::make_exception_ptr(py::error_already_set());
}

void find_main_thread() {
  main_thread =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
}

}  // namespace

void bind_backend(py::module_& module) {
  find_main_thread();
  py::module_::import("os").attr("register_at_fork")(py::arg("after_in_child") =
                                                         py::cpp_function(&find_main_thread));
  set_signal_runner(&run_signal_handlers);
  set_interrupt_check(&interrupted);

  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      // new_group() calls this on the ranks that stay outside, which have nothing to do.
      .def("perform_nocolor_split", [](Backend& /*self*/, const py::handle& /*device*/) {});
  module.def("create_backend",
             torch::wrap_pybind_function_no_gil([](const c10d::DistributedBackendOptions& options) {
               return c10::make_intrusive<Backend>(options,
                                                   PythonServices{make_gloo, is_device_enabled});
             }));
  module.def("prepare_for_exit", &Backend::prepare_for_exit,
             py::call_guard<py::gil_scoped_release>());
}

}  // namespace anynpu::torch_ext
