// An HCCL communicator.
#pragma once

#include <string>

#include "anynpu/nccl_like.h"
#include "plugins/ascend/device.h"

namespace anynpu::ascend {

// HCCL has no abort: the host ends queued work by aborting its streams.
struct HcclLibrary {
  using Handle = HcclComm;
  using Type = HcclDataType;
  using Op = HcclReduceOp;

  static void broadcast(void* /*send*/, auto... rest) {
    call_hccl(cann().hccl.HcclBroadcast, rest...);
  }
  static void all_reduce(auto... args) { call_hccl(cann().hccl.HcclAllReduce, args...); }
  static void reduce(auto... args) { call_hccl(cann().hccl.HcclReduce, args...); }
  static void all_gather(auto... args) { call_hccl(cann().hccl.HcclAllGather, args...); }
  static void reduce_scatter(auto... args) { call_hccl(cann().hccl.HcclReduceScatter, args...); }
  static void check(HcclComm handle, int device);
  static void destroy(HcclComm handle, int device);
};

// What the ranks found out about each other; equal on all of them.
struct Agreement {
  bool one_host = true;
  bool uneven = true;  // every rank's SDK has the V collectives
  bool fused = true;   // every rank's SDK has the fused ops, and its config allows them
};

}  // namespace anynpu::ascend

struct anynpu_comm : anynpu::sdk::NcclLikeCommunicator<anynpu::ascend::HcclLibrary> {
  using NcclLikeCommunicator::NcclLikeCommunicator;
  ~anynpu_comm();

  int32_t size = 1;
  std::string name;  // by which the fused ops find it
  anynpu::ascend::Agreement agreed;
};

namespace anynpu::ascend {

bool supports_collective(anynpu_comm* comm, anynpu_collective_kind kind, anynpu_dtype dtype,
                         anynpu_reduce_op reduce, int32_t uneven);
void launch_collective(anynpu_comm* comm, const Collective* collective, const anynpu_call* call);
void transfer(anynpu_comm* comm, const Message* messages, size_t count, const anynpu_call* call);

}  // namespace anynpu::ascend
