// A CNCL communicator.
#pragma once

#include "anynpu/nccl_like.h"
#include "plugins/cambricon/sdk/sdk.h"

namespace anynpu::cambricon {

struct CnclLibrary {
  using Handle = cnclComm_t;
  using Type = cnclDataType_t;
  using Op = cnclReduceOp_t;

  static void broadcast(auto... args) { call(&Cncl::cnclBroadcast, args...); }
  static void all_reduce(auto... args) { call(&Cncl::cnclAllReduce, args...); }
  static void reduce(auto... args) { call(&Cncl::cnclReduce, args...); }
  static void all_gather(auto... args) { call(&Cncl::cnclAllGather, args...); }
  static void reduce_scatter(auto... args) { call(&Cncl::cnclReduceScatter, args...); }
  static void group_start() { call(&Cncl::cnclGroupStart); }
  static void group_end() { call(&Cncl::cnclGroupEnd); }
  static void send(void* data, size_t bytes, auto... rest) {
    call(&Cncl::cnclSend, data, bytes, cnclUint8, rest...);
  }
  static void recv(void* data, size_t bytes, auto... rest) {
    call(&Cncl::cnclRecv, data, bytes, cnclUint8, rest...);
  }
  static void check(cnclComm_t handle, int device);
  static void abort(cnclComm_t handle, int device);
  static void destroy(cnclComm_t handle, int /*device*/) { call(&Cncl::cnclFreeComm, handle); }
};

}  // namespace anynpu::cambricon

struct anynpu_comm : anynpu::sdk::NcclLikeCommunicator<anynpu::cambricon::CnclLibrary> {
  using NcclLikeCommunicator::NcclLikeCommunicator;

  bool has_bfloat16 = false;
  bool propagates_nan = false;
};

namespace anynpu::cambricon {

bool supports_collective(anynpu_comm* comm, anynpu_collective_kind kind, anynpu_dtype dtype,
                         anynpu_reduce_op reduce, int32_t uneven);
void launch_collective(anynpu_comm* comm, const Collective* collective, const anynpu_call* call);
void transfer(anynpu_comm* comm, const Message* messages, size_t count, const anynpu_call* call);

}  // namespace anynpu::cambricon
