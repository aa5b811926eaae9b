// Builds and runs graphs on GE. Only GE's `const char*` and AscendString overloads are used.
#include <ge/ge_api.h>
#include <graph/operator_factory.h>
#include <unistd.h>

#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "anynpu/plugin_support.h"
#include "anynpu/sdk_calls.h"
#include "plugins/ascend/ge/interface.h"

struct anynpu_graph {
  ge::Graph definition{"anynpu"};
  std::vector<anynpu::Tensor> inputs;
  std::vector<anynpu::Tensor> outputs;
  // A compiled graph has one set of intermediate buffers, so each stream gets a copy of its own.
  std::vector<uint32_t> copies;
  std::map<anynpu_stream*, uint32_t> copy_for;
};

namespace anynpu::ascend {
namespace {

using support::guarded;
using Options = std::map<ge::AscendString, ge::AscendString>;

struct GeSession {
  std::mutex mutex;
  std::unique_ptr<ge::Session> session;  // null once GE is finalised
  uint32_t next_id = 0;
  pid_t process = 0;
};

GeSession& engine() {
  static auto* const instance = new GeSession;
  return *instance;
}

void check(const char* function, uint32_t code, anynpu_status status = ANYNPU_DEVICE_ERROR) {
  if (code == ge::SUCCESS) return;
  const ge::AscendString text = ge::GEGetErrorMsgV2();
  fail(status, "{} failed with code {}: {}", function, code,
       text.GetString() != nullptr ? text.GetString() : "");
}

ge::DataType ge_type(anynpu_dtype dtype) {
  if (dtype == ANYNPU_FLOAT32) return ge::DT_FLOAT;
  return dtype == ANYNPU_FLOAT16 ? ge::DT_FLOAT16 : ge::DT_BF16;
}

ge::TensorDesc descriptor(const Tensor& tensor) {
  const auto shape = shape_of(tensor);
  return ge::TensorDesc(ge::Shape(std::vector<int64_t>(shape.begin(), shape.end())), ge::FORMAT_ND,
                        ge_type(tensor.dtype));
}

// Turns nodes into GE's operators. GE infers the shapes and types of all but the inputs.
class Builder {
 public:
  void add(const anynpu_node& node) { results_.push_back(translate(node)); }

  [[nodiscard]] const std::vector<ge::Operator>& inputs() const { return inputs_; }
  [[nodiscard]] const ge::Operator& result(int32_t node) const { return results_.at(node); }

 private:
  ge::Operator translate(const anynpu_node& node) {
    if (node.kind == ANYNPU_NODE_INPUT) return input(node.result);
    if (node.kind == ANYNPU_NODE_ELTWISE) return eltwise(node);
    ge::Operator op = binary(node.kind == ANYNPU_NODE_ADD ? "Add" : "MatMul",
                             result(node.operands[0]), result(node.operands[1]));
    if (node.kind == ANYNPU_NODE_MATMUL) {
      op.SetAttr("transpose_x1", node.transpose[0] != 0);
      op.SetAttr("transpose_x2", node.transpose[1] != 0);
    }
    return op;
  }

  ge::Operator input(const Tensor& tensor) {
    ge::Operator data = create("Data");
    data.SetAttr("index", static_cast<int64_t>(inputs_.size()));
    check("UpdateInputDesc", data.UpdateInputDesc("x", descriptor(tensor)));
    check("UpdateOutputDesc", data.UpdateOutputDesc("y", descriptor(tensor)));
    return inputs_.emplace_back(data);
  }

  // GE's own Eltwise takes at most 32 inputs and coefficients up to 1, and is not on every chip.
  // So this is a chain in float32, which GE fuses.
  ge::Operator eltwise(const anynpu_node& node) {
    const char* type = node.reduce == ANYNPU_SUM   ? "Add"
                       : node.reduce == ANYNPU_MAX ? "Maximum"
                                                   : "Mul";
    const anynpu_dtype dtype = node.result.dtype;
    ge::Operator folded;
    for (size_t i = 0; i < node.operand_count; ++i) {
      ge::Operator term = result(node.operands[i]);
      if (dtype != ANYNPU_FLOAT32) term = cast(term, ANYNPU_FLOAT32);
      const double coefficient = node.coefficients != nullptr ? node.coefficients[i] : 1.0;
      // A lone operand is scaled too, so that the node has a result of its own.
      if (coefficient != 1.0 || node.operand_count == 1) {
        term = unary("Muls", term).SetAttr("value", static_cast<float>(coefficient));
      }
      folded = i == 0 ? term : binary(type, folded, term);
    }
    return dtype != ANYNPU_FLOAT32 ? cast(folded, dtype) : folded;
  }

  ge::Operator cast(const ge::Operator& x, anynpu_dtype dtype) {
    return unary("Cast", x).SetAttr("dst_type", static_cast<int64_t>(ge_type(dtype)));
  }
  ge::Operator unary(const char* type, const ge::Operator& x) {
    return create(type).SetInput("x", x);
  }
  ge::Operator binary(const char* type, const ge::Operator& a, const ge::Operator& b) {
    return create(type).SetInput("x1", a).SetInput("x2", b);
  }

  ge::Operator create(const char* type) {
    const std::string name = std::format("{}_{}", type, created_++);
    ge::Operator op = ge::OperatorFactory::CreateOperator(name.c_str(), type);
    if (op.IsEmpty()) fail(ANYNPU_UNSUPPORTED, "GE has no {}; check ASCEND_OPP_PATH", type);
    return op;
  }

  std::vector<ge::Operator> results_;
  std::vector<ge::Operator> inputs_;
  int created_ = 0;
};

// Needs the engine's lock.
void compile_copy(anynpu_graph& graph) {
  ge::Session& session = *engine().session;
  const uint32_t id = engine().next_id++;
  check("AddGraphWithCopy", session.AddGraphWithCopy(id, graph.definition));
  try {
    check("CompileGraph", session.CompileGraph(id), ANYNPU_UNSUPPORTED);
  } catch (const Error&) {
    session.RemoveGraph(id);
    throw;
  }
  graph.copies.push_back(id);
}

std::vector<ge::Tensor> on_buffers(const std::vector<Tensor>& tensors, void* const* buffers) {
  std::vector<ge::Tensor> bound;
  for (const Tensor& tensor : tensors) {
    ge::TensorDesc on_device = descriptor(tensor);
    on_device.SetPlacement(ge::kPlacementDevice);
    auto* data = static_cast<uint8_t*>(buffers[bound.size()]);
    check("SetData",
          bound.emplace_back(on_device).SetData(data, extent_bytes(tensor), [](uint8_t*) {}));
  }
  return bound;
}

// Runs before the destructors of GE's own statics. A forked child has none of GE's threads.
void finalise() {
  if (getpid() != engine().process) return;
  const std::lock_guard lock(engine().mutex);
  engine().session.reset();
  ge::GEFinalize();
}

void start(int32_t device, int32_t deterministic) {
  const Options options{
      {"ge.exec.deviceId", std::to_string(device).c_str()},
      // By default GE computes float32 in float16.
      {"ge.graphRunMode", "1"},
      {"ge.exec.precision_mode", "must_keep_origin_dtype"},
      {"ge.exec.allow_hf32", "false"},
      {"ge.deterministic", deterministic != 0 ? "1" : "0"},
  };
  check("GEInitialize", ge::GEInitialize(options));
  engine().session = std::make_unique<ge::Session>(options);
  engine().process = getpid();
  std::atexit(finalise);
}

void build(const anynpu_node* nodes, size_t node_count, const int32_t* outputs, size_t output_count,
           anynpu_graph** result) {
  auto graph = std::make_unique<anynpu_graph>();
  Builder builder;
  for (const anynpu_node& node : std::span(nodes, node_count)) {
    builder.add(node);
    if (node.kind == ANYNPU_NODE_INPUT) graph->inputs.push_back(node.result);
  }
  std::vector<ge::Operator> ends;
  for (const int32_t output : std::span(outputs, output_count)) {
    ends.push_back(builder.result(output));
    graph->outputs.push_back(nodes[output].result);
  }
  graph->definition.SetInputs(builder.inputs()).SetOutputs(ends);

  const std::lock_guard lock(engine().mutex);
  if (!engine().session) fail(ANYNPU_UNSUPPORTED, "GE has ended with the process");
  compile_copy(*graph);
  *result = graph.release();
}

void run(anynpu_graph* graph, void* const* inputs, void* const* outputs, const anynpu_call* call) {
  const std::vector<ge::Tensor> sources = on_buffers(graph->inputs, inputs);
  std::vector<ge::Tensor> targets = on_buffers(graph->outputs, outputs);
  const std::lock_guard lock(engine().mutex);
  if (!engine().session) fail(ANYNPU_UNAVAILABLE, "GE has ended with the process");
  if (!graph->copy_for.contains(call->stream)) {
    if (graph->copy_for.size() == graph->copies.size()) compile_copy(*graph);
    graph->copy_for.emplace(call->stream, graph->copies.back());
  }
  check("RunGraphWithStreamAsync",
        engine().session->RunGraphWithStreamAsync(graph->copy_for.at(call->stream), call->stream,
                                                  sources, targets));
}

void destroy(anynpu_graph* graph) {
  const std::lock_guard lock(engine().mutex);
  if (!engine().session) return;  // GE's libraries may be gone, so its objects are left alone
  const std::unique_ptr<anynpu_graph> owned(graph);
  sdk::Cleanup cleanup;
  for (const uint32_t id : graph->copies) {
    cleanup.run([&] { check("RemoveGraph", engine().session->RemoveGraph(id)); });
  }
  cleanup.finish();
}

constexpr anynpu_ge kInterface{
    .size = sizeof(anynpu_ge),
    .last_error = support::last_error,
    .start = guarded<start>,
    .graph = {.size = sizeof(anynpu_graph_table),
              .build = guarded<build>,
              .run = guarded<run>,
              .destroy = guarded<destroy>},
};

}  // namespace
}  // namespace anynpu::ascend

const anynpu_ge* anynpu_get_ge() { return &anynpu::ascend::kInterface; }
