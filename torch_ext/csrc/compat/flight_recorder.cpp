#include "compat/flight_recorder.h"

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/csrc/distributed/c10d/hooks/FlightRecorderHook.hpp>

namespace anynpu::torch_ext::compat {

// An entry costs more than a small collective, so the recorder is on only if asked for.
FlightRecorder::FlightRecorder()
    : is_wanted_(c10d::getCvarInt({"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"}, 0) >
                 0) {}

void FlightRecorder::attach(c10d::ProcessGroup& group) {
  if (!is_wanted_.exchange(false)) return;
  hook_ = c10d::FlightRecorderHook::attach(
      c10::intrusive_ptr<c10d::ProcessGroup>::unsafe_reclaim_from_nonowning(&group));
}

void FlightRecorder::resolve_and_attach(const std::string& group_name) {
  try {
    attach(*c10d::resolve_process_group(group_name));
  } catch (const c10::Error&) {
    is_wanted_ = false;  // the group was made outside torch.distributed's functions
  }
}

void FlightRecorder::detach() {
  is_wanted_ = false;
  hook_.reset();
}

}  // namespace anynpu::torch_ext::compat
