// The fused ops, composed of chunked matmuls that overlap an engine's collectives.
#pragma once

#include <optional>

#include "group/engine.h"

namespace anynpu::group {

// How all ranks compose one fused op.
struct FusedPlan {
  bool on_host = false;
  int chunks = 0;
};

// Checks that all ranks ask for the same op, and settles on what all of them can do. `host` is the
// ranks' engine on host memory.
FusedPlan agree_on_fused(const Op& op, Engine& host, const Context& context);

class FusedComposer {
 public:
  explicit FusedComposer(CollectiveRunner& engine) : engine_(engine) {}

  Route run(const Op& op, const FusedPlan& plan, const Context& context);

 private:
  CollectiveRunner& engine_;
  // For the matmuls, so that the communicator stays on the caller's stream.
  std::optional<Stream> compute_stream_;
};

}  // namespace anynpu::group
