// The loaded SDK: checked calls, and owners for its handles.
#pragma once

#include <array>
#include <string>
#include <utility>

#include "anynpu/sdk_calls.h"
#include "plugins/cambricon/sdk/declarations.h"

namespace anynpu::cambricon {

using Version = std::array<int, 3>;

struct Neuware : Cnrt, Cncl, Cnnl {
  Version cncl_version{};
  int device_count = 0;
  // Of the first card. Should another differ, its known answers show what it lacks.
  bool has_bfloat16 = false;
  bool is_mlu300 = false;
  std::string description;
};

void load_neuware();
const Neuware& neuware();

// Each names the call, its code and the SDK's text for it.
Error error_of(const std::string& call, cnrtRet_t code);
Error error_of(const std::string& call, cnclResult_t code);
Error error_of(const std::string& call, cnnlStatus_t code);

// As call(&Cnrt::cnrtSetDevice, 0).
template <typename Function, typename Table, typename... Args>
void call(Function Table::* function, Args... args) {
  using Code = decltype((neuware().*function)(args...));
  constexpr Error (*kErrorOf)(const std::string&, Code) = error_of;
  sdk::kCheckedCall<kErrorOf>(neuware().*function, args...);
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
  if (code != cnrtRet_t{}) throw error_of((neuware().*query).name(), code);
  return true;
}

using sdk::warn_on_failure;

// A handle from Create(&handle, args...).
template <typename Handle, auto Create, auto Destroy>
class SdkHandle : public sdk::Owned<Handle> {
 public:
  template <typename... Args>
  explicit SdkHandle(Args... args)
      : sdk::Owned<Handle>(create(args...), [](Handle handle) { call(Destroy, handle); }) {}

 private:
  static Handle create(auto... args) {
    Handle handle = nullptr;
    call(Create, &handle, args...);
    return handle;
  }
};

using Queue = SdkHandle<cnrtQueue_t, &Cnrt::cnrtQueueCreate, &Cnrt::cnrtQueueDestroy>;
using DeviceMemory = SdkHandle<void*, &Cnrt::cnrtMalloc, &Cnrt::cnrtFree>;

int current_device();
int device_attribute(cnrtDeviceAttr_t attribute, int device);

}  // namespace anynpu::cambricon
