// What the simulated CNRT lends to the simulated CNCL and CNNL. The three write their own
// constants, from Cambricon's headers, and share nothing with the plugin.
//
// Settings, beside those of the engine:
//   chip           MLU370, MLU570 or MLU590 (MLU590). The MLU370 has no bfloat16 or TF32, loses
//                  a float16 infinity in a mixed addition, and limits the span of a copy
//   notifiers      how many may be alive (1024)
//   cnrt_major     the version that CNRT reports (6 or 7)
//   cncl_int64     whether CNCL has the 64-bit integers (0 in CNToolkit 3, 1 in 4)
//   cnnl_mixed     whether OpTensor takes float32 beside a half type (1)
//   cnnl_renumber  "tf32", "beta", "add" or "cast": that enum value means something else
//   cnnl_saves_rms 1: an RMS norm saves the root mean square, not its inverse (0)
#pragma once

#include <memory>

#include "sim_engine/control.h"
#include "sim_engine/stream.h"

namespace neuware {

int toolkit();  // 3 or 4

struct Chip {
  std::string_view name;
  int major;
  int minor;
  bool bfloat16_and_tf32;
};
const Chip& chip();

// Until it chooses another, a thread has device 0.
int device();

// A created queue of the current device, or one of the special handles 0, 1 and 2.
std::shared_ptr<sim::Stream> queue_of(const void* queue);

inline void write_version(int* major, int* minor, int* patch, int major_value, int minor_value) {
  sim::at(major) = major_value;
  sim::at(minor) = minor_value;
  sim::at(patch) = 0;
}

}  // namespace neuware
