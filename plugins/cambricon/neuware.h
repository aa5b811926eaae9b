// The loaded SDK: checked calls, and owners for its handles.
#pragma once

#include <array>
#include <string>
#include <utility>

#include "anynpu/plugin_support.h"
#include "plugins/cambricon/declarations.h"

namespace anynpu::cambricon {

using Version = std::array<int, 3>;

struct Neuware : Cnrt, Cncl, Cnnl {
  Version cncl_version{};
  std::string description;
};

void load_neuware();
const Neuware& neuware();

// The SDK has no such kernel for these arguments.
class Declined : public Error {
  using Error::Error;
};

// Each throws an Error that names the call, its code and the SDK's text for it.
[[noreturn]] void raise(const std::string& call, cnrtRet_t code);
[[noreturn]] void raise(const std::string& call, cnclResult_t code);
[[noreturn]] void raise(const std::string& call, cnnlStatus_t code);

// As call(&Cnrt::cnrtSetDevice, 0).
template <typename Function, typename Table, typename... Args>
void call(Function Table::* function, Args... args) {
  const auto code = (neuware().*function)(args...);
  if (code != decltype(code){}) raise((neuware().*function).name(), code);
}

// For cnrtQueueQuery and cnrtQueryNotifier.
template <typename Function, typename Handle>
bool is_done(Function Cnrt::* query, Handle handle) {
  const cnrtRet_t code = (neuware().*query)(handle);
  // The header names one of these codes, and callers in the field see the other.
  if (code == cnrtErrorNotReady || code == cnrtErrorBusy) {
    (void)neuware().cnrtGetLastError();  // another user of CNRT would take it for a failure
    return false;
  }
  if (code != cnrtRet_t{}) raise((neuware().*query).name(), code);
  return true;
}

// For clean-up, which has no caller to throw to.
template <typename Body>
void warn_on_failure(const Body& body) noexcept {
  try {
    body();
  } catch (const std::exception& error) {
    support::log(ANYNPU_LOG_WARNING, error.what());
  }
}

// A handle from Create(&handle, args...).
template <typename Handle, auto Create, auto Destroy>
class Owned {
 public:
  template <typename... Args>
  explicit Owned(Args... args) {
    call(Create, &handle_, args...);
  }
  Owned(Owned&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  Owned& operator=(Owned&&) = delete;
  ~Owned() {
    if (handle_ != nullptr) warn_on_failure([&] { call(Destroy, handle_); });
  }

  [[nodiscard]] Handle get() const { return handle_; }

 private:
  Handle handle_ = nullptr;
};

using Queue = Owned<cnrtQueue_t, &Cnrt::cnrtQueueCreate, &Cnrt::cnrtQueueDestroy>;
using DeviceMemory = Owned<void*, &Cnrt::cnrtMalloc, &Cnrt::cnrtFree>;

int current_device();
int device_attribute(cnrtDeviceAttr_t attribute, int device);

}  // namespace anynpu::cambricon
