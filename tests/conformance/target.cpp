#include "target.h"

#include <atomic>
#include <mutex>

#include "anynpu/ops.h"
#include "anynpu/workspace.h"

namespace anynpu::conformance {
namespace {

constexpr Milliseconds kProgressTime{100};

std::vector<void*> data_of(std::span<const Tensor> tensors) {
  std::vector<void*> data;
  for (const Tensor& tensor : tensors) data.push_back(tensor.data);
  return data;
}

// Collects the ends of posted messages.
struct Endings {
  explicit Endings(size_t count) : peers(count), left(count) {}

  void add(size_t index, int peer, const char* failure) {
    const std::lock_guard lock(mutex);
    peers[index] = peer;
    if (failure != nullptr) error = failure;
    --left;
  }
  std::vector<int> result() {
    const std::lock_guard lock(mutex);
    if (!error.empty()) throw std::runtime_error(error);
    return peers;
  }

  std::mutex mutex;
  std::vector<int> peers;
  std::string error;
  std::atomic<size_t> left;
};

class AbiTarget final : public Target {
 public:
  AbiTarget(const Context& where, anynpu_comm* comm)
      : Target(*where.plugin, where.device, where.timeout), plugin_(*where.plugin), comm_(comm) {}
  ~AbiTarget() override {
    plugin_.runtime.stream_synchronize(context.stream);
    if (comm_ != nullptr) plugin_.comm.destroy(comm_);
  }

  void run(const Op& given) override {
    Op op = given;
    op.comm = communicates(op.kind) ? comm_ : nullptr;
    // The host never launches a kernel that has failed its known answers.
    if (!is_native(op, context)) throw Unsupported{};
    launch([&](const anynpu_call* call) { return plugin_.ops.launch(&op, call); });
  }

  void run(const Collective& c, bool uneven) override {
    if (plugin_.comm.supports(comm_, c.kind, c.dtype, c.reduce, uneven ? 1 : 0) == 0) {
      throw Unsupported{};
    }
    launch([&](const anynpu_call* call) { return plugin_.comm.launch(comm_, &c, call); });
  }

  void run(const GraphPlan& plan, std::span<const Tensor> inputs,
           std::span<const std::vector<Tensor>> output_sets) override {
    if (plugin_.graph.build == nullptr) throw Unsupported{};
    std::vector<anynpu_node> nodes;
    for (const Graph::Node& node : plan.nodes) {
      nodes.push_back(
          node.for_plugin(contiguous_tensor(nullptr, inputs[0].dtype, plan.shapes[nodes.size()])));
    }
    anynpu_graph* graph = nullptr;
    const anynpu_status status = plugin_.graph.build(
        nodes.data(), nodes.size(), plan.results.data(), plan.results.size(), &graph);
    if (status == ANYNPU_UNSUPPORTED) throw Unsupported{};
    plugin_.check(status);
    for (const auto& outputs : output_sets) {
      launch([&](const anynpu_call* call) {
        return plugin_.graph.run(graph, data_of(inputs).data(), data_of(outputs).data(), call);
      });
    }
    synchronize(context);
    plugin_.check(plugin_.graph.destroy(graph));
  }

  void exchange(std::span<const Message> messages) override {
    if (plugin_.comm.transfer == nullptr) throw Unsupported{};
    launch([&](const anynpu_call* call) {
      return plugin_.comm.transfer(comm_, messages.data(), messages.size(), call);
    });
  }

  std::vector<int> post(std::span<const Message> messages) override {
    if (plugin_.comm.post == nullptr) throw Unsupported{};
    using Slot = std::pair<std::shared_ptr<Endings>, size_t>;
    const auto endings = std::make_shared<Endings>(messages.size());
    for (size_t i = 0; i < messages.size(); ++i) {
      const anynpu_completion completion{
          .user = new Slot(endings, i),
          .done = [](void* user, anynpu_status /*status*/, const char* error, int32_t peer) {
            const std::unique_ptr<Slot> slot(static_cast<Slot*>(user));
            slot->first->add(slot->second, peer, error);
          }};
      plugin_.check(plugin_.comm.post(comm_, &messages[i], &completion, context.timeout.count()));
    }
    const auto finished = [](void* user) { return static_cast<Endings*>(user)->left == 0 ? 1 : 0; };
    while (endings->left != 0) {
      plugin_.check(plugin_.comm.progress(comm_, finished, endings.get(), kProgressTime.count()));
    }
    return endings->result();
  }

  void abort() override { plugin_.check(plugin_.comm.abort(comm_, "a test")); }
  void check_health() override { plugin_.check(plugin_.comm.async_error(comm_)); }
  [[nodiscard]] bool takes_any_layout() const override { return plugin_.has(ANYNPU_ANY_LAYOUT); }

 private:
  void launch(const std::function<anynpu_status(const anynpu_call*)>& slot) {
    Workspace workspace(context);
    const anynpu_call call = workspace.call();
    plugin_.check(slot(&call));
  }

  const Plugin& plugin_;
  anynpu_comm* comm_;
};

class CoreTarget final : public Target {
 public:
  CoreTarget(const Context& where, std::shared_ptr<Group> group)
      : Target(*where.plugin, where.device, where.timeout), group_(std::move(group)) {
    if (!group_) return;
    rank = group_->rank();
    size = group_->size();
  }

  void run(const Op& op) override {
    note_route(group_ ? group_->run(op, context) : anynpu::run(op, context));
  }
  void run(const Collective& c, bool /*uneven*/) override { note_route(group_->run(c, context)); }

  void run(const GraphPlan& plan, std::span<const Tensor> inputs,
           std::span<const std::vector<Tensor>> output_sets) override {
    Graph graph;
    for (const Graph::Node& node : plan.nodes) graph.append(node);
    for (const int32_t result : plan.results) graph.output(result);
    for (const auto& outputs : output_sets) note_route(graph.run(inputs, outputs, context));
  }

  void exchange(std::span<const Message> messages) override { post(messages); }

  std::vector<int> post(std::span<const Message> messages) override {
    const auto endings = std::make_shared<Endings>(messages.size());
    for (size_t i = 0; i < messages.size(); ++i) {
      group_->post(messages[i], context, [endings, i](int peer, const std::exception_ptr& error) {
        try {
          if (error) std::rethrow_exception(error);
          endings->add(i, peer, nullptr);
        } catch (const std::exception& failure) {
          endings->add(i, peer, failure.what());
        }
      });
    }
    while (endings->left != 0) group_->progress([&] { return endings->left == 0; }, kProgressTime);
    return endings->result();
  }

  void abort() override { group_->abort("a test"); }
  void check_health() override { group_->check_health(); }
  [[nodiscard]] bool takes_any_layout() const override { return true; }

 private:
  std::shared_ptr<Group> group_;
};

}  // namespace

Target::Target(const Plugin& plugin, int device, Milliseconds timeout)
    : stream(plugin, device), context(stream.context()), arena_(context) {
  context.timeout = timeout;
}

Arena& Target::fresh_arena() {
  arena_.clear();
  return arena_;
}

void Target::check(const Op& op) {
  arena_.expect_reference(op);
  arena_.run([&] { run(op); });
}

std::unique_ptr<Target> abi_target(const Context& where, anynpu_comm* comm, int rank, int size) {
  auto target = std::make_unique<AbiTarget>(where, comm);
  target->rank = rank;
  target->size = size;
  return target;
}

std::unique_ptr<Target> core_target(const Context& where, std::shared_ptr<Group> group) {
  return std::make_unique<CoreTarget>(where, std::move(group));
}

}  // namespace anynpu::conformance
