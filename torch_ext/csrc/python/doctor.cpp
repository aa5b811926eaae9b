// What `python -m anynpu doctor` asks of core.
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <memory>

#include "anynpu/ops.h"
#include "anynpu/reference.h"
#include "anynpu/staging.h"
#include "anynpu/workspace.h"
#include "python/bindings.h"

namespace py = pybind11;

namespace anynpu::torch_ext {
namespace {

constexpr int64_t kTimeoutMs = 30'000;

// The route of each op's samples on device 0, by dtype and name. Of several, the first counts.
py::dict op_routes(const Plugin& plugin) {
  const Stream stream(plugin, 0);
  const Context context = stream.context();
  Workspace workspace(context);
  void* block = workspace.allocate(reference::SampleCall::kBytes);
  py::dict table;
  for (const anynpu_dtype dtype : {ANYNPU_FLOAT32, ANYNPU_FLOAT16, ANYNPU_BFLOAT16}) {
    py::dict routes;
    for (const reference::Sample& sample : reference::samples(dtype)) {
      if (routes.contains(py::str(sample.name))) continue;
      reference::SampleCall call(sample, block);
      copy_and_wait(context, block, call.image(), call.kBytes, ANYNPU_HOST_TO_DEVICE);
      const Route route = run_step(call.op(), context);
      routes[py::str(sample.name)] = kRouteNames.at(static_cast<size_t>(route));
    }
    table[py::str(name_of(dtype))] = routes;
  }
  synchronize(context);
  return table;
}

// The dtypes that a communicator on device 0 takes, for each collective and all-reduce op.
py::dict native_collectives(const Plugin& plugin) {
  py::dict table;
  if (plugin.comm.create_all == nullptr) return table;
  const int32_t device = 0;
  const DeviceGuard guard(plugin, device);
  anynpu_comm* created = nullptr;
  plugin.check(plugin.comm.create_all(1, &device, kTimeoutMs, &created));
  const std::unique_ptr<anynpu_comm, decltype(plugin.comm.destroy)> comm(created,
                                                                         plugin.comm.destroy);
  const auto add = [&](const std::string& label, anynpu_collective_kind kind, anynpu_reduce_op op) {
    std::vector<std::string_view> dtypes;
    for (int index = ANYNPU_BOOL; index <= ANYNPU_FLOAT64; ++index) {
      const auto dtype = static_cast<anynpu_dtype>(index);
      const int32_t uneven = kind == ANYNPU_ALL_TO_ALL ? 1 : 0;
      if (is_reducible(dtype, op) && plugin.comm.supports(created, kind, dtype, op, uneven) != 0) {
        dtypes.push_back(name_of(dtype));
      }
    }
    table[py::str(label)] = dtypes;
  };
  for (int kind = ANYNPU_BROADCAST; kind < std::ssize(kCollectiveNames); ++kind) {
    const int ops = kind == ANYNPU_ALL_REDUCE ? ANYNPU_MAX + 1 : 1;
    for (int op = 0; op < ops; ++op) {
      std::string label(kCollectiveNames.at(kind));
      if (ops > 1) label += std::format(" {}", kReduceOpNames.at(op));
      add(label, static_cast<anynpu_collective_kind>(kind), static_cast<anynpu_reduce_op>(op));
    }
  }
  return table;
}

}  // namespace

void bind_doctor(py::module_& module) {
  module.def("chosen_plugin", [] {
    const Config config = active_config();
    return std::tuple(config.plugin.value, config.plugin.origin,
                      config.file.empty() ? std::nullopt : std::optional(config.file));
  });
  module.def("known_plugins", &known_plugins);
  module.def("load_plugin", &load_plugin, py::return_value_policy::reference);
  module.def("device_info", [](const Plugin& plugin, int device) {
    const anynpu_device_info info = device_info(plugin, device);
    return std::tuple(std::string(info.name), info.free_bytes, info.total_bytes);
  });
  module.def("op_routes", &op_routes);
  module.def("native_collectives", &native_collectives);
}

}  // namespace anynpu::torch_ext
