// The graph table: decides which graphs GE may run and hands them to the GE library.
#include <boost/dll/runtime_symbol_info.hpp>
#include <filesystem>
#include <mutex>
#include <set>

#include "anynpu/sdk_calls.h"
#include "plugins/ascend/device.h"
#include "plugins/ascend/ge/interface.h"
#include "plugins/ascend/kernels/aclnn.h"
#include "plugins/ascend/tables.h"

namespace anynpu::ascend {
namespace {

using support::guarded;

std::filesystem::path library_path() {
  if (const auto configured = support::text_option("ge_library")) return *configured;
  return boost::dll::symbol_location(kGraphTable).parent_path().parent_path() / "libanynpu_ge.so";
}

// Why there is no graph engine, or nothing if there is one.
std::optional<std::string> obstacle() {
  if (!support::text_option("ge_library") && !std::filesystem::exists(library_path())) {
    return "anynpu was built without ANYNPU_CANN_GE";
  }
  // GE's options hold for the whole process, and so would change that library's results.
  if (!cann().is_owner) return "GE is left to the library that started ACL";
  return std::nullopt;
}

class GeLibrary {
 public:
  // Starting GE takes seconds, so it waits for the first graph.
  void start() {
    const std::lock_guard lock(mutex_);
    const int32_t device = Device::current_index();
    if (device_ >= 0 && device != device_) {
      fail(ANYNPU_UNSUPPORTED, "GE serves one device in a process, and has device {}", device_);
    }
    if (device_ >= 0) return;
    if (const auto reason = obstacle()) fail(ANYNPU_UNSUPPORTED, "no graph engine: {}", *reason);
    if (library_ == nullptr) library_ = load();
    const DeviceScope scope(Device::current());  // GE makes a context of its own current
    check(library_->start(device, cann().deterministic ? 1 : 0));
    device_ = device;
  }

  template <typename Slot, typename... Args>
  void call(Slot anynpu_graph_table::* slot, Args... args) const {
    const DeviceScope scope(Device::at(device_));
    check((library_->graph.*slot)(args...));
  }

  void destroy(anynpu_graph* graph) const {
    sdk::Cleanup cleanup;
    std::optional<DeviceScope> scope;
    cleanup.run([&] { scope.emplace(Device::at(device_)); });
    cleanup.run([&] { check(library_->graph.destroy(graph)); });
    cleanup.finish();
  }

 private:
  static const anynpu_ge* load() {
    const std::filesystem::path path = library_path();
    const sdk::Places places{.folders = {path.parent_path()},
                             .remedy =
                                 "Source CANN's set_env.sh, and check "
                                 "plugins.ascend.options.ge_library in the config"};
    const auto library = sdk::Library::open(places, {path.filename().native()});
    auto* get = library.function<decltype(anynpu_get_ge)>("anynpu_get_ge");
    if (get == nullptr || get()->size != sizeof(anynpu_ge)) {
      fail(ANYNPU_UNAVAILABLE, "{} is not the GE library of this anynpu version", path.string());
    }
    return get();
  }

  void check(anynpu_status status) const {
    if (status != ANYNPU_OK) throw Error(status, library_->last_error());
  }

  std::mutex mutex_;
  const anynpu_ge* library_ = nullptr;
  int32_t device_ = -1;
};

constinit GeLibrary engine;

bool can_run(const anynpu_node& node) {
  const anynpu_dtype dtype = node.result.dtype;
  if (!(is_half(dtype) || dtype == ANYNPU_FLOAT32) || !is_arithmetic(dtype)) return false;
  if (element_count(node.result) == 0) return false;
  switch (node.kind) {
    case ANYNPU_NODE_INPUT:
    case ANYNPU_NODE_ADD:
      return true;
    case ANYNPU_NODE_MATMUL:
      return dtype != ANYNPU_FLOAT32 || cann().chip.float32_matmul;
    case ANYNPU_NODE_ELTWISE:
      return node.reduce == ANYNPU_SUM || node.reduce == ANYNPU_PRODUCT ||
             (node.reduce == ANYNPU_MAX && cann().chip.keeps_nan);
    default:
      return false;
  }
}

void build(const anynpu_node* nodes, size_t node_count, const int32_t* outputs, size_t output_count,
           anynpu_graph** graph) {
  for (size_t i = 0; i < node_count; ++i) {
    if (!can_run(nodes[i])) {
      fail(ANYNPU_UNSUPPORTED, "GE on {} can't compute node {}, of {}", cann().soc, i,
           describe(nodes[i].result));
    }
  }
  std::set<int32_t> seen;
  for (const int32_t output : std::span(outputs, output_count)) {
    if (nodes[output].kind == ANYNPU_NODE_INPUT || !seen.insert(output).second) {
      fail(ANYNPU_UNSUPPORTED, "GE would not give node {} an output buffer of its own", output);
    }
  }
  engine.start();
  engine.call(&anynpu_graph_table::build, nodes, node_count, outputs, output_count, graph);
}

void run(anynpu_graph* graph, void* const* inputs, void* const* outputs, const anynpu_call* call) {
  engine.call(&anynpu_graph_table::run, graph, inputs, outputs, call);
}

void destroy(anynpu_graph* graph) { engine.destroy(graph); }

}  // namespace

std::string describe_graph_engine() {
  const auto reason = obstacle();
  return std::format("graphs: {}\n", reason ? "op by op; " + *reason : library_path().string());
}

const anynpu_graph_table kGraphTable{
    .size = sizeof(anynpu_graph_table),
    .build = guarded<build>,
    .run = guarded<run>,
    .destroy = guarded<destroy>,
};

}  // namespace anynpu::ascend
