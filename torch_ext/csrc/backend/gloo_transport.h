// Core's transport between islands, on PyTorch's Gloo.
#pragma once

#include <c10/util/intrusive_ptr.h>

#include <functional>
#include <memory>

#include "anynpu/transport.h"

namespace c10d {
class Backend;
}

namespace anynpu::torch_ext {

class GlooMesh;

// One process group's connections between hosts, which its CPU group and its device group share.
class GlooConnections {
 public:
  using MakeGloo = std::function<c10::intrusive_ptr<c10d::Backend>()>;

  // The first call, which is the CPU group's, calls `make_gloo` for a new ProcessGroupGloo over all
  // the ranks that nothing else uses. The connections last until either transport is closed.
  std::shared_ptr<Transport> open_transport(const MakeGloo& make_gloo);

 private:
  std::weak_ptr<GlooMesh> mesh_;
};

}  // namespace anynpu::torch_ext
