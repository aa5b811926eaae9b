#include "plugins/ascend/device.h"

#include <deque>

#include "anynpu/plugin_support.h"

namespace anynpu::ascend {
namespace {

// What the getter gives, or `value` on a thread without a context.
template <typename Function, typename Value>
Value get_or(const Function& getter, Value value) {
  Value found{};
  const aclError code = getter(&found);
  if (code == ACL_SUCCESS) return found;
  if (code != ACL_ERROR_RT_CONTEXT_NULL) throw acl_error(getter.name(), code);
  take_error_text();
  return value;
}

}  // namespace

Device& Device::at(int32_t index) {
  static auto* const devices = [] {
    auto* all = new std::deque<Device>;
    for (int32_t i = 0; i < cann().device_count; ++i) all->emplace_back(i);
    return all;
  }();
  if (index < 0 || index >= cann().device_count) {
    fail(ANYNPU_INVALID_ARGUMENT, "there is no device {}; CANN finds {}", index,
         cann().device_count);
  }
  return (*devices)[index];
}

int32_t Device::current_index() { return get_or(cann().acl.aclrtGetDevice, int32_t{-1}); }

Device& Device::current() {
  const int32_t index = current_index();
  if (index < 0) fail(ANYNPU_INVALID_ARGUMENT, "this thread has no current device");
  return at(index);
}

void Device::make_current() {
  const Acl& acl = cann().acl;
  const std::lock_guard lock(mutex_);
  // aclrtSetDevice takes a reference each time, so it runs once.
  if (context_ == nullptr) {
    call_acl(acl.aclrtSetDevice, index_);
    call_acl(acl.aclrtGetCurrentContext, &context_);
  } else {
    call_acl(acl.aclrtSetCurrentContext, context_);
  }
  if (!is_configured_ && cann().deterministic) {
    // CANN 8 reads the context's switch, and CANN 9 mostly the process's.
    if (acl.aclrtSetSysParamOpt) call_acl(acl.aclrtSetSysParamOpt, ACL_OPT_DETERMINISTIC, 1);
    call_acl(acl.aclrtCtxSetSysParamOpt, ACL_OPT_DETERMINISTIC, 1);
  }
  is_configured_ = true;
}

std::optional<aclrtContext> enter_device(Device& device) {
  aclrtContext previous = get_or(cann().acl.aclrtGetCurrentContext, aclrtContext{});
  device.make_current();
  return previous != nullptr ? std::optional(previous) : std::nullopt;
}

void restore_context(aclrtContext context) { call_acl(cann().acl.aclrtSetCurrentContext, context); }

}  // namespace anynpu::ascend
