#include "anynpu/replay.h"

#include <pybind11/stl.h>

#include "python/bindings.h"

namespace py = pybind11;

namespace anynpu::torch_ext {
namespace {

ReplayTensor layout_of(const py::handle& entry) {
  return {.dtype = entry["dtype"].cast<std::string>(),
          .shape = entry["shape"].cast<std::vector<int64_t>>(),
          .strides = entry["strides"].cast<std::vector<int64_t>>()};
}

ReplayCall call_of(const py::dict& record, std::vector<std::string> inputs) {
  const py::object get = record.attr("get");
  ReplayCall call{.name = record["name"].cast<std::string>(),
                  .reduce = record["reduce"].cast<std::string>(),
                  .scalars = record["scalars"].cast<std::vector<double>>(),
                  .value = get("value", py::list()).cast<std::vector<uint8_t>>(),
                  .root = get("root", 0).cast<int>(),
                  .chunks = get("chunks", 0).cast<int>()};
  for (const py::handle entry : record["inputs"]) {
    std::string& bytes = inputs.at(call.inputs.size());
    call.inputs.emplace_back(layout_of(entry)).bytes = std::move(bytes);
  }
  for (const py::handle entry : record["outputs"]) call.outputs.push_back(layout_of(entry));
  return call;
}

// For each rank: its record and its inputs' bytes in, its outputs' bytes out.
py::list run(Replayer& replayer, const py::list& records, const py::list& inputs) {
  std::vector<ReplayCall> ranks;
  ranks.reserve(records.size());
  for (size_t rank = 0; rank < records.size(); ++rank) {
    ranks.push_back(call_of(records[rank], inputs[rank].cast<std::vector<std::string>>()));
  }
  {
    const py::gil_scoped_release unlocked;
    replayer.run(ranks);
  }
  py::list results;
  for (const ReplayCall& call : ranks) {
    py::list outputs;
    for (const ReplayTensor& output : call.outputs) outputs.append(py::bytearray(output.bytes));
    results.append(outputs);
  }
  return results;
}

}  // namespace

void bind_replay(py::module_& module) {
  py::class_<Replayer>(module, "Replayer").def(py::init<const Plugin&>()).def("run", &run);
}

}  // namespace anynpu::torch_ext
