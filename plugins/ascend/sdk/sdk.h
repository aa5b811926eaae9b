// The opened SDK, and calls into it that throw on failure.
#pragma once

#include <string>
#include <string_view>

#include "anynpu/sdk_calls.h"
#include "plugins/ascend/sdk/chip.h"
#include "plugins/ascend/sdk/declarations.h"

namespace anynpu::ascend {

struct Sdk {
  Acl acl;
  AclDump dump;
  Hccl hccl;
  Nnopbase nnopbase;
  Opapi opapi;

  std::string soc;
  Chip chip;
  int device_count = 0;
  // Whether we started ACL. If not, its process-wide settings are left to whoever did.
  bool is_owner = false;
  bool deterministic = false;
  std::string description;
};

// Loads the libraries and starts ACL. Nothing ever finalises it or resets a device: another
// library may have joined since, and the driver frees everything when the process ends.
void open_sdk();
const Sdk& cann();

// The calling thread's pending error text. Reading clears it.
std::string take_error_text();

// The failure that a function has just returned on this thread, with the SDK's text.
Error acl_error(std::string_view function, aclError code);
Error hccl_error(std::string_view function, HcclResult code);
Error null_error(std::string_view function);

// As call_acl(cann().acl.aclrtSetDevice, 0).
inline constexpr auto& call_acl = sdk::kCheckedCall<acl_error>;
inline constexpr auto& call_hccl = sdk::kCheckedCall<hccl_error>;

}  // namespace anynpu::ascend
