// What CANN 9 adds to the runtime.
#include <cstdio>

#include "sim_ascend/sdk/state.h"

namespace sim::cann {
extern "C" {

int aclsysGetVersionStr(char* package, char* version) {
  return call("aclsysGetVersionStr", runtime_code, [&] {
    require(std::string_view(&at(package)) == "runtime", "no such package");
    std::snprintf(&at(version), 128, "9.1.0 (simulated)");
  });
}

int aclFinalizeReference(uint64_t* left) {
  return call("aclFinalizeReference", runtime_code, [&] {
    require(init_count > 0, "ACL is not initialised");
    at(left) = --init_count;
  });
}

}  // extern "C"
}  // namespace sim::cann
