#include "graph/engine.h"

#include <algorithm>

#include "anynpu/ops.h"
#include "anynpu/workspace.h"
#include "tracker/work_tracker.h"
#include "warn.h"

namespace anynpu {
namespace {

constexpr size_t kKeptBuilds = 32;

using Key = std::vector<int64_t>;

Key key_of(std::span<const anynpu_node> nodes, size_t outputs, const Context& context) {
  // An engine may tie a built graph, and its scratch memory, to one stream.
  Key key{reinterpret_cast<intptr_t>(context.plugin), context.device,
          reinterpret_cast<intptr_t>(context.stream), static_cast<int64_t>(outputs)};
  for (const anynpu_node& node : nodes) {
    key.insert(key.end(),
               {node.result.dtype, node.result.dims, node.transpose[0], node.transpose[1]});
    key.insert(key.end(), node.result.shape, node.result.shape + node.result.dims);
  }
  return key;
}

bool is_plain_buffer(const Tensor& tensor) {
  return is_contiguous(tensor) && reinterpret_cast<uintptr_t>(tensor.data) % 64 == 0;
}

// Lets the matmuls read a column-major input in place, if nothing else reads it.
void absorb_transpose(std::span<anynpu_node> nodes, int32_t input, Tensor& value) {
  if (value.dims != 2 || is_contiguous(value) || !is_contiguous(transposed(value))) return;
  const auto needs_row_major = [&](const anynpu_node& node) {
    return node.kind != ANYNPU_NODE_MATMUL &&
           std::count(node.operands, node.operands + node.operand_count, input) > 0;
  };
  if (std::ranges::any_of(nodes, needs_row_major)) return;
  value = transposed(value);
  nodes[input].result = contiguous_tensor(nullptr, value.dtype, shape_of(value));
  for (anynpu_node& node : nodes) {
    for (size_t i = 0; node.kind == ANYNPU_NODE_MATMUL && i < 2; ++i) {
      if (node.operands[i] == input) node.transpose[i] ^= 1;
    }
  }
}

}  // namespace

class Graph::Engine::Built {
 public:
  Built(Key key, std::span<const anynpu_node> nodes, std::span<const Value> outputs,
        const Context& context)
      : key_(std::move(key)),
        plugin_(*context.plugin),
        device_(context.device),
        last_run_(plugin_, device_) {
    const anynpu_status status =
        plugin_.graph.build(nodes.data(), nodes.size(), outputs.data(), outputs.size(), &handle_);
    if (status != ANYNPU_UNSUPPORTED) plugin_.check(status);
    if (status != ANYNPU_OK) handle_ = nullptr;
  }
  Built(const Built&) = delete;
  Built& operator=(const Built&) = delete;

  ~Built() {
    if (handle_ == nullptr) return;
    warn_on_failure([&] { last_run_.drain(); });
    warn_on_failure([&] {
      const DeviceGuard guard(plugin_, device_);
      plugin_.check(plugin_.graph.destroy(handle_));
    });
  }

  [[nodiscard]] const Key& key() const { return key_; }
  [[nodiscard]] bool declined() const { return handle_ == nullptr; }

  void run(std::span<void* const> inputs, std::span<void* const> outputs, const anynpu_call& call) {
    plugin_.check(plugin_.graph.run(handle_, inputs.data(), outputs.data(), &call));
    last_run_.record(call.stream);
  }

 private:
  Key key_;
  const Plugin& plugin_;
  int device_;
  Event last_run_;
  anynpu_graph* handle_ = nullptr;
};

Graph::Engine::Engine() = default;
Graph::Engine::~Engine() = default;

Graph::Engine::Built& Graph::Engine::built_for(std::span<const anynpu_node> nodes,
                                               std::span<const Value> outputs,
                                               const Context& context) {
  Key key = key_of(nodes, outputs.size(), context);
  const auto found = std::ranges::find(recent_, key, &Built::key);
  if (found != recent_.end()) {
    recent_.splice(recent_.begin(), recent_, found);
  } else {
    if (recent_.size() == kKeptBuilds) recent_.pop_back();
    recent_.emplace_front(std::move(key), nodes, outputs, context);
  }
  return recent_.front();
}

bool Graph::Engine::run(const Graph& graph, std::span<const Tensor> values,
                        const Context& context) {
  if (context.plugin->graph.build == nullptr) return false;
  std::vector<anynpu_node> nodes;
  for (const Node& node : graph.nodes_) {
    const Tensor& value = values[nodes.size()];
    if (element_count(value) == 0) return false;
    nodes.push_back(node.for_plugin(value));
  }
  std::vector<Tensor> inputs;
  for (Value i = 0; i < std::ssize(nodes); ++i) {
    if (nodes[i].kind == ANYNPU_NODE_INPUT)
      absorb_transpose(nodes, i, inputs.emplace_back(values[i]));
  }

  const std::scoped_lock lock(mutex_);
  const DeviceGuard guard(context);
  Built& built = built_for(nodes, graph.outputs_, context);
  if (built.declined()) return false;

  Workspace workspace(context);
  const auto plain = [&](const Tensor& tensor) {
    return is_plain_buffer(tensor) ? tensor : workspace.tensor(tensor.dtype, shape_of(tensor));
  };
  std::vector<void*> input_data;
  std::vector<void*> output_data;
  for (const Tensor& input : inputs) {
    const Tensor buffer = plain(input);
    if (buffer.data != input.data) copy(input, buffer, context);
    input_data.push_back(buffer.data);
  }
  output_data.reserve(graph.outputs_.size());
  for (const Value output : graph.outputs_) output_data.push_back(plain(values[output]).data);
  WorkTracker::Launch launch(context);
  launch.reads(inputs);
  for (size_t i = 0; i < output_data.size(); ++i) {
    launch.writes(output_data[i], extent_bytes(values[graph.outputs_[i]]));
  }
  built.run(input_data, output_data, workspace.call());
  for (size_t i = 0; i < output_data.size(); ++i) {
    const Tensor& output = values[graph.outputs_[i]];
    copy_bytes(context, output.data, output_data[i], extent_bytes(output), ANYNPU_DEVICE_TO_DEVICE);
  }
  return true;
}

}  // namespace anynpu
