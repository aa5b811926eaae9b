#include "anynpu/graph.h"

#include <ATen/ops/empty.h>
#include <ATen/record_function.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>

#include "anynpu/ops.h"
#include "bridge.h"
#include "ops/eltwise.h"
#include "python/bindings.h"

namespace anynpu::torch_ext {
namespace {

std::vector<at::Tensor> run_graph(const Graph& graph, std::vector<at::Tensor> inputs) {
  RECORD_FUNCTION("anynpu::graph", std::vector<c10::IValue>(inputs.begin(), inputs.end()));
  std::vector<Tensor> input_views;
  for (at::Tensor& input : inputs) {
    input = input.resolve_neg();
    input_views.push_back(view_of(input));
  }
  std::vector<Tensor> output_views = graph.outputs_for(input_views);
  std::vector<at::Tensor> outputs;
  for (Tensor& view : output_views) {
    // No node converts, so an output has the dtype of some input.
    const auto like = std::ranges::find(input_views, view.dtype, &Tensor::dtype);
    const at::TensorOptions options = inputs[like - input_views.begin()].options();
    outputs.push_back(at::empty({view.shape, view.shape + view.dims}, options));
    view.data = outputs.back().data_ptr();
  }
  translate_errors([&] { graph.run(input_views, output_views, context_for(inputs[0].device())); });
  return outputs;
}

// Whether the device can do a many-input eltwise in fewer passes than pairwise ops take.
bool folds_eltwise(c10::Device device, c10::ScalarType type, std::string_view mode, size_t count) {
  const Context context = context_for(device);
  const std::vector tensors(count, contiguous_tensor(nullptr, to_dtype(type), {1024}));
  return context.plugin->graph.build != nullptr ||
         is_native(make_op(ANYNPU_OP_ELTWISE, tensors, {tensors.data(), 1}, reduce_of(mode)),
                   context);
}

}  // namespace

void bind_graph(py::module_& module) {
  py::class_<Graph>(module, "Graph")
      .def(py::init<>())
      .def("input", &Graph::input)
      .def("eltwise",
           [](Graph& self, std::vector<Graph::Value> operands, std::string_view mode,
              std::vector<double> coefficients) {
             return self.eltwise(std::move(operands), reduce_of(mode), std::move(coefficients));
           })
      .def("add", &Graph::add)
      .def("matmul", [](Graph& self, Graph::Value a, Graph::Value b) { return self.matmul(a, b); })
      .def("output", &Graph::output)
      .def("run", torch::wrap_pybind_function_no_gil(run_graph));
  module.def("folds_eltwise", &folds_eltwise);
}

}  // namespace anynpu::torch_ext
