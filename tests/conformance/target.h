// The two ways in which the same cases reach a plugin: by its tables, or through core.
#pragma once

#include <memory>
#include <span>

#include "anynpu/graph.h"
#include "anynpu/group.h"
#include "arena.h"
#include "report.h"

namespace anynpu::conformance {

struct GraphPlan {
  std::span<const Graph::Node> nodes;
  std::span<const Shape> shapes;  // one per node
  std::span<const int32_t> results;
};

// One rank's device and stream. Its device must be current.
class Target {
 public:
  Target(const Plugin& plugin, int device, Milliseconds timeout);
  virtual ~Target() = default;

  // These throw Unsupported for what a plugin declines; core declines nothing.
  virtual void run(const Op& op) = 0;
  virtual void run(const Collective& collective, bool uneven) = 0;
  // Builds the graph once, and runs it for each set of outputs.
  virtual void run(const GraphPlan& plan, std::span<const Tensor> inputs,
                   std::span<const std::vector<Tensor>> output_sets) = 0;
  // Messages that match in order, and messages that match by tag. The latter returns the peers.
  virtual void exchange(std::span<const Message> messages) = 0;
  virtual std::vector<int> post(std::span<const Message> messages) = 0;
  virtual void abort() = 0;
  virtual void check_health() = 0;

  // Whether parts may lie anywhere, and fused ops take any strides and a K or N for each rank.
  [[nodiscard]] virtual bool takes_any_layout() const = 0;

  // Starts a case.
  Arena& fresh_arena();
  // Ends one: runs an op on the arena's tensors and compares it with the reference.
  void check(const Op& op);

  Stream stream;
  Context context;
  int rank = 0;
  int size = 1;

 private:
  Arena arena_;
};

// Owns `comm`. Without a communicator or group, a target runs only ops that need no peers.
std::unique_ptr<Target> abi_target(const Context& where, anynpu_comm* comm = nullptr, int rank = 0,
                                   int size = 1);
std::unique_ptr<Target> core_target(const Context& where, std::shared_ptr<Group> group = nullptr);

// The cases.
void check_runtime(Section& section, Target& target);
void check_ops(Section& section, Target& target);
void check_mx(Section& section, Target& target);
void check_graphs(Section& section, Target& target);
void check_collectives(Section& section, Target& target, bool all_dtypes);
void check_messages(Section& section, Target& target);
void check_fused(Section& section, Target& target);

}  // namespace anynpu::conformance
