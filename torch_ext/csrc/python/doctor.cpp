// What `python -m anynpu doctor` asks of core.
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <memory>

#include "anynpu/ops.h"
#include "anynpu/workspace.h"
#include "python/bindings.h"

namespace py = pybind11;

namespace anynpu::torch_ext {
namespace {

constexpr int64_t kSide = 64;
constexpr int64_t kTimeoutMs = 30'000;

// Runs small ops on device 0.
class RouteFinder {
 public:
  explicit RouteFinder(const Plugin& plugin)
      : stream_(plugin, 0), context_(stream_.context()), workspace_(context_) {}

  py::dict routes_for(anynpu_dtype dtype) {
    const Tensor a = zeros(dtype);
    const Tensor out = zeros(dtype);
    const Tensor scales = zeros(ANYNPU_FLOAT8_E8M0, kSide / 32);
    const Tensor codes = zeros(ANYNPU_FLOAT4_E2M1_X2, kSide / 2);
    const Tensor other = zeros(dtype == ANYNPU_FLOAT32 ? ANYNPU_FLOAT16 : ANYNPU_FLOAT32);
    py::dict routes;
    routes["strided copy"] = route(ANYNPU_OP_COPY, {transposed(a)}, {out});
    routes["conversion"] = route(ANYNPU_OP_COPY, {a}, {other});
    routes["add"] = route(ANYNPU_OP_ELTWISE, {a, a}, {out});
    routes["multiply"] = route(ANYNPU_OP_ELTWISE, {a, a}, {out}, ANYNPU_PRODUCT);
    routes["maximum"] = route(ANYNPU_OP_ELTWISE, {a, a}, {out}, ANYNPU_MAX);
    routes["matmul"] = route(ANYNPU_OP_MATMUL, {a, a}, {out});
    routes["mx_quantize"] = route(ANYNPU_OP_MX_QUANTIZE, {a}, {codes, scales});
    routes["mx_matmul"] = route(ANYNPU_OP_MX_MATMUL, {codes, scales, codes, scales}, {out});
    synchronize(context_);
    return routes;
  }

 private:
  Tensor zeros(anynpu_dtype dtype, int64_t columns = kSide) {
    const Tensor tensor = workspace_.tensor(dtype, std::array{kSide, columns});
    set_bytes(context_, tensor.data, 0, extent_bytes(tensor));
    return tensor;
  }

  std::string_view route(anynpu_op_kind kind, const std::vector<Tensor>& inputs,
                         const std::vector<Tensor>& outputs, anynpu_reduce_op reduce = ANYNPU_SUM) {
    const Route route = run_step(make_op(kind, inputs, outputs, reduce), context_);
    return kRouteNames.at(static_cast<size_t>(route));
  }

  Stream stream_;
  Context context_;
  Workspace workspace_;
};

py::dict op_routes(const Plugin& plugin) {
  RouteFinder finder(plugin);
  py::dict routes;
  for (const anynpu_dtype dtype : {ANYNPU_FLOAT32, ANYNPU_FLOAT16, ANYNPU_BFLOAT16}) {
    routes[py::str(name_of(dtype))] = finder.routes_for(dtype);
  }
  return routes;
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
