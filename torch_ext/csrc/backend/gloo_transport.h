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

// Calls `make_gloo` once, for a new ProcessGroupGloo over all the group's ranks that nothing else
// uses.
std::shared_ptr<Transport> connect_gloo(
    const std::function<c10::intrusive_ptr<c10d::Backend>()>& make_gloo);

}  // namespace anynpu::torch_ext
