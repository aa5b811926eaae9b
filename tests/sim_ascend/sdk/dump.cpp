// The argument dump: in libascendcl.so in CANN 8, libascend_dump.so in CANN 9.
#include "sim_ascend/sdk/state.h"

namespace sim::cann {
extern "C" {

int aclopStartDumpArgs(uint32_t type, const char* folder) {
  return call("aclopStartDumpArgs", runtime_code, [&] {
    require(type == 1 && at(folder) != '\0', "expected type 1 and a folder");
    require(set_dump_folder(folder).empty(), "the dump is already on");
    count_live("argument dump", 1);
  });
}

int aclopStopDumpArgs(uint32_t type) {
  return call("aclopStopDumpArgs", runtime_code, [&] {
    require(type == 1, "expected type 1");
    require(!set_dump_folder("").empty(), "the dump is not on");
    count_live("argument dump", -1);
  });
}

}  // extern "C"
}  // namespace sim::cann
