// Runs a graph on the plugin's graph table.
#pragma once

#include <list>
#include <mutex>

#include "anynpu/graph.h"

namespace anynpu {

class Graph::Engine {
 public:
  Engine();
  ~Engine();

  // `values` has one entry per node, with data for inputs and outputs. False if the plugin
  // declines the graph.
  bool run(const Graph& graph, std::span<const Tensor> values, const Context& context);

 private:
  class Built;

  Built& built_for(std::span<const anynpu_node> nodes, std::span<const Value> outputs,
                   const Context& context);

  std::mutex mutex_;
  std::list<Built> recent_;  // most recently used first
};

}  // namespace anynpu
