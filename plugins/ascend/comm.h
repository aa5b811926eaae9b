// An HCCL communicator.
#pragma once

#include <atomic>
#include <string>

#include "plugins/ascend/device.h"

namespace anynpu::ascend {

// What the ranks found out about each other; equal on all of them.
struct Agreement {
  bool one_host = true;
  bool uneven = true;  // every rank's SDK has the V collectives
  bool fused = true;   // every rank's SDK has the fused ops, and its config allows them
};

}  // namespace anynpu::ascend

struct anynpu_comm {
  anynpu::ascend::HcclComm handle = nullptr;
  anynpu::ascend::Device* device = nullptr;
  int32_t rank = 0;
  int32_t size = 1;
  std::string name;  // by which the fused ops find it
  anynpu::ascend::Agreement agreed;
  std::atomic<bool> is_aborted = false;

  void check_not_aborted() const {
    if (is_aborted) anynpu::fail(ANYNPU_ABORTED, "the communicator was aborted");
  }
};

namespace anynpu::ascend {

bool supports_collective(anynpu_comm* comm, anynpu_collective_kind kind, anynpu_dtype dtype,
                         anynpu_reduce_op reduce, int32_t uneven);
void launch_collective(anynpu_comm* comm, const anynpu_collective* collective,
                       const anynpu_call* call);
void transfer(anynpu_comm* comm, const anynpu_message* messages, size_t count,
              const anynpu_call* call);

}  // namespace anynpu::ascend
