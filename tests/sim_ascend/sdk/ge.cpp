// The graph engine: libge_runner.so.
#define SIM_GE_IMPLEMENTATION
#include <ge/ge_api.h>
#include <unistd.h>

#include <cstring>
#include <set>
#include <variant>

#include "sim_ascend/sdk/state.h"

namespace ge {

struct Node {
  std::string name;
  std::string type;
  std::map<std::string, std::shared_ptr<Node>> inputs;
  std::map<std::string, std::variant<int64_t, float, bool>> attributes;
  std::optional<TensorDesc> output;

  template <typename T>
  T attribute(const std::string& key) const {
    const auto found = attributes.find(key);
    if (found != attributes.end() && std::holds_alternative<T>(found->second)) {
      return std::get<T>(found->second);
    }
    sim::refuse(sim::Fault::kInvalidArgument, "{} lacks '{}' of the right type", name, key);
  }
};

namespace {

using sim::require;
using sim::Type;
using Values = std::map<const Node*, sim::Tensor>;

int ge_code(sim::Fault /*fault*/) { return 1343225857; }

struct Engine {
  ~Engine() {
    if (process == getpid()) sim::flag("the process ends without GEFinalize");
  }

  pid_t process = 0;  // 0 unless initialised
  int device = 0;
  int sessions = 0;
  bool keeps_float32 = false;
} engine;

Type type_of(int64_t type) {
  require(type != DT_BF16 || sim::cann::chip() != sim::cann::Chip::k910,
          "no bfloat16 on this chip");
  return type == DT_FLOAT ? Type::kFloat32 : type == DT_FLOAT16 ? Type::kFloat16 : Type::kBFloat16;
}

// Makes the tensors of a node and of all that it needs, and adds the steps that compute them.
class Planner {
 public:
  explicit Planner(Values inputs) : values_(std::move(inputs)) {}

  sim::Tensor value(const Node& node) {
    if (const auto known = values_.find(&node); known != values_.end()) return known->second;
    require(names_.insert(node.name).second, "two operators have one name");
    sim::Tensor result = plan(node);
    if (result.type == Type::kFloat32 && !engine.keeps_float32) {
      steps.emplace_back([result, half = sim::Tensor::scratch(Type::kFloat16, result.shape)] {
        sim::copy(result, half);
        sim::copy(half, result);
      });
    }
    return values_.emplace(&node, result).first->second;
  }

  std::vector<std::function<void()>> steps;

 private:
  sim::Tensor input(const Node& node, const std::string& port) {
    require(node.inputs.contains(port), "an input is not connected, or is not one of the graph's");
    return value(*node.inputs.at(port));
  }

  sim::Tensor plan(const Node& node) {
    if (node.type == "Cast" || node.type == "Muls" || node.type == "Data") {
      return unary(node, input(node, "x"));
    }
    const sim::Tensor a = input(node, "x1");
    const sim::Tensor b = input(node, "x2");
    require(a.type == b.type, "the operands' types differ");
    if (node.type == "MatMul") {
      require(a.shape.size() == 2 && b.shape.size() == 2, "MatMul takes matrices");
      return product(node.attribute<bool>("transpose_x1") ? a.transposed() : a,
                     node.attribute<bool>("transpose_x2") ? b.transposed() : b);
    }
    const sim::Binary how{.op = node.type == "Add"   ? sim::Reduce::kSum
                                : node.type == "Mul" ? sim::Reduce::kProduct
                                                     : sim::Reduce::kMax};
    sim::Tensor y = sim::Tensor::scratch(a.type, sim::broadcast_shape(a.shape, b.shape));
    steps.emplace_back([=] { sim::binary(how, a, b, y); });
    return y;
  }

  sim::Tensor unary(const Node& node, const sim::Tensor& x) {
    const bool casts = node.type == "Cast";
    const float factor = casts ? 1 : node.attribute<float>("value");
    sim::Tensor y = sim::Tensor::scratch(
        casts ? type_of(node.attribute<int64_t>("dst_type")) : x.type, x.shape);
    steps.emplace_back([=] {
      std::vector<double> values = sim::read(x);
      for (double& value : values) value *= factor;
      sim::write(values, y);
    });
    return y;
  }

  sim::Tensor product(const sim::Tensor& a, const sim::Tensor& b) {
    require(a.shape[1] == b.shape[0], "the inner sizes differ");
    require(a.type != Type::kFloat32 || sim::cann::chip() != sim::cann::Chip::k910,
            "this chip can't multiply in float32");
    sim::Tensor y = sim::Tensor::scratch(a.type, {a.shape[0], b.shape[1]});
    steps.emplace_back([=] { sim::matmul({}, a, b, y); });
    return y;
  }

  Values values_;
  std::set<std::string> names_;
};

sim::Tensor on_device(const Tensor& tensor, Type type, const sim::Dims& shape) {
  require(tensor.desc_.placement_ == kPlacementDevice, "a tensor is not placed on the device");
  require(reinterpret_cast<uintptr_t>(tensor.data_.get()) % 32 == 0, "a tensor is not aligned");
  require(type_of(tensor.desc_.type_) == type && tensor.desc_.shape_.dims_ == shape &&
              tensor.size_ >= sim::bytes_of(type, sim::count_of(shape)),
          "a tensor does not fit the graph");
  return sim::Tensor::on_device(tensor.data_.get(), type, shape);
}

// Without tensors, this only checks the graph.
std::vector<std::function<void()>> plan(const Graph& graph, const std::vector<Tensor>* inputs,
                                        const std::vector<Tensor>* outputs) {
  Values values;
  for (const Operator& data : graph.inputs_) {
    const Node& node = *data.node_;
    require(node.type == "Data" && node.output.has_value(), "an input is no described Data");
    const Type type = type_of(node.output->type_);
    const sim::Dims& shape = node.output->shape_.dims_;
    values.emplace(&node, inputs != nullptr
                              ? on_device(inputs->at(node.attribute<int64_t>("index")), type, shape)
                              : sim::Tensor::scratch(type, shape));
  }
  Planner planner(std::move(values));
  for (size_t i = 0; i < graph.outputs_.size(); ++i) {
    const sim::Tensor result = planner.value(*graph.outputs_[i].node_);
    if (outputs == nullptr) continue;
    planner.steps.emplace_back([result, to = on_device(outputs->at(i), result.type, result.shape)] {
      sim::copy(result, to);
    });
  }
  return std::move(planner.steps);
}

template <typename Value>
Operator& set_attribute(Operator& op, const char* name, Value value) {
  op.node_->attributes[name] = value;
  return op;
}

}  // namespace

AscendString::AscendString(const char* text) : text_(text, text + std::strlen(text) + 1) {}

graphStatus Tensor::SetData(uint8_t* data, size_t size,
                            const std::function<void(uint8_t*)>& deleter) {
  return sim::call("SetData", ge_code, [&] {
    require(data != nullptr && size != 0, "there is no data");
    data_.reset(data, deleter);
    size_ = size;
  });
}

Operator& Operator::SetInput(const char* name, const Operator& source) {
  node_->inputs[name] = source.node_;
  return *this;
}
Operator& Operator::SetAttr(const char* name, int64_t value) {
  return set_attribute(*this, name, value);
}
Operator& Operator::SetAttr(const char* name, float value) {
  return set_attribute(*this, name, value);
}
Operator& Operator::SetAttr(const char* name, bool value) {
  return set_attribute(*this, name, value);
}

graphStatus Operator::UpdateInputDesc(const char* name, const TensorDesc& /*desc*/) {
  return sim::call("UpdateInputDesc", ge_code, [&] { require(name[0] == 'x', "no such input"); });
}

graphStatus Operator::UpdateOutputDesc(const char* name, const TensorDesc& desc) {
  return sim::call("UpdateOutputDesc", ge_code, [&] {
    require(std::string_view(name) == "y", "no such output");
    node_->output = desc;
  });
}

// Operator types are registered when GE starts.
Operator OperatorFactory::CreateOperator(const char* name, const char* type) {
  const bool is_known = sim::cann::is_among<std::string_view>(
      type, {"Data", "Add", "Mul", "Maximum", "Muls", "Cast", "MatMul"});
  if (engine.process == 0 || !is_known) return {};
  return {std::make_shared<Node>(name, type)};
}

Status GEInitialize(const std::map<AscendString, AscendString>& options) {
  return sim::call("GEInitialize", ge_code, [&] {
    const auto option = [&](const char* name) {
      return std::string(options.contains(name) ? options.at(name).GetString() : "0");
    };
    if (engine.process != 0) return;  // the first caller's options stay
    engine.process = getpid();
    engine.device = std::stoi(option("ge.exec.deviceId"));
    engine.keeps_float32 = option("ge.exec.precision_mode") == "must_keep_origin_dtype";
    static sim::cann::Context own;
    own.device = engine.device;
    sim::cann::bind_context(&own);
  });
}

Status GEFinalize() {
  return sim::call("GEFinalize", ge_code, [] {
    if (engine.sessions != 0) sim::flag("GE is finalised while a session lives");
    engine.process = 0;
  });
}

AscendString GEGetErrorMsgV2() { return {sim::take_last_failure().c_str()}; }

struct Session::State {
  struct Added {
    Graph graph;
    std::shared_ptr<sim::cann::AclStream> stream;
    sim::Mark last_run;
  };

  Added& find(uint32_t id) {
    require(graphs.contains(id), "no graph has this id");
    return graphs.at(id);
  }

  std::map<uint32_t, Added> graphs;
};

Session::Session(const std::map<AscendString, AscendString>& /*options*/)
    : state_(std::make_unique<State>()) {
  if (engine.process == 0) sim::flag("a session is made before GEInitialize");
  ++engine.sessions;
}

Session::~Session() { --engine.sessions; }

Status Session::AddGraphWithCopy(uint32_t id, const Graph& graph) {
  return sim::call("AddGraphWithCopy", ge_code, [&] {
    require(state_->graphs.try_emplace(id, graph).second, "the id is taken");
    sim::count_live("GE graph", 1);
  });
}

Status Session::CompileGraph(uint32_t id) {
  return sim::call("CompileGraph", ge_code,
                   [&] { plan(state_->find(id).graph, nullptr, nullptr); });
}

Status Session::RunGraphWithStreamAsync(uint32_t id, void* handle,
                                        const std::vector<Tensor>& inputs,
                                        std::vector<Tensor>& outputs) {
  return sim::call("RunGraphWithStreamAsync", ge_code, [&] {
    State::Added& added = state_->find(id);
    const auto stream = sim::cann::current_stream(handle);
    require(stream->context->is_default && stream->context->device == engine.device,
            "the stream is not in the default context of GE's device");
    require(!added.stream || added.stream == stream || added.last_run.reached(),
            "the graph's buffers are in use on another stream");
    require(inputs.size() == added.graph.inputs_.size() &&
                outputs.size() == added.graph.outputs_.size(),
            "the number of tensors does not fit the graph");
    added.stream = stream;
    added.last_run = stream->enqueue([steps = plan(added.graph, &inputs, &outputs)] {
      for (const auto& step : steps) step();
    });
  });
}

Status Session::RemoveGraph(uint32_t id) {
  return sim::call("RemoveGraph", ge_code, [&] {
    if (!state_->find(id).last_run.reached()) sim::flag("a graph is removed while it runs");
    state_->graphs.erase(id);
    sim::count_live("GE graph", -1);
  });
}

}  // namespace ge
