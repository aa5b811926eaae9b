// Stands in until gloo_transport.cpp exists.
#include "anynpu/error.h"
#include "backend/gloo_transport.h"

namespace anynpu::torch_ext {

__attribute__((weak)) std::shared_ptr<Transport> connect_gloo(
    const std::function<c10::intrusive_ptr<c10d::Backend>()>& /*make_gloo*/) {
  fail(ANYNPU_UNSUPPORTED, "this build has no transport between islands");
}

}  // namespace anynpu::torch_ext
