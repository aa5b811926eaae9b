// Collectives and messages on CNCL. Core composes barrier, gather, scatter, all-to-all and the
// uneven forms from what is here.
#include "plugins/cambricon/communicator.h"

namespace anynpu::cambricon {
namespace {

constexpr Version kFirstWithInt64{1, 21, 0};

std::optional<cnclDataType_t> type_for(const anynpu_comm& comm, anynpu_dtype dtype) {
  const auto when = [](bool offered, cnclDataType_t type) {
    return offered ? std::optional(type) : std::nullopt;
  };
  switch (dtype) {
    case ANYNPU_BOOL:
    case ANYNPU_UINT8:
      return cnclUint8;
    case ANYNPU_INT8:
      return cnclInt8;
    case ANYNPU_UINT16:
      return cnclUint16;
    case ANYNPU_INT16:
      return cnclInt16;
    case ANYNPU_UINT32:
      return cnclUint32;
    case ANYNPU_INT32:
      return cnclInt32;
    case ANYNPU_UINT64:
      return when(neuware().cncl_version >= kFirstWithInt64, cnclUint64);
    case ANYNPU_INT64:
      return when(neuware().cncl_version >= kFirstWithInt64, cnclInt64);
    case ANYNPU_FLOAT16:
      return cnclFloat16;
    case ANYNPU_BFLOAT16:
      return when(comm.has_bfloat16, cnclBfloat16);
    case ANYNPU_FLOAT32:
      return cnclFloat32;
    default:
      return std::nullopt;
  }
}

std::optional<cnclReduceOp_t> op_for(const anynpu_comm& comm, anynpu_dtype dtype,
                                     anynpu_reduce_op reduce) {
  if (dtype == ANYNPU_BOOL) {
    if (reduce == ANYNPU_SUM || reduce == ANYNPU_MAX || reduce == ANYNPU_BOR) return cnclMax;
    if (reduce == ANYNPU_PRODUCT || reduce == ANYNPU_MIN || reduce == ANYNPU_BAND) return cnclMin;
    return std::nullopt;
  }
  if (reduce == ANYNPU_SUM) return cnclSum;
  if (reduce == ANYNPU_PRODUCT) return cnclProd;
  if (!is_integral(dtype) && !comm.propagates_nan) return std::nullopt;
  if (reduce == ANYNPU_MAX) return cnclMax;
  if (reduce == ANYNPU_MIN) return cnclMin;
  return std::nullopt;
}

// CNCL names these types, but Cambricon's own PyTorch backend reduces none of them, and a refusal
// would break the group.
bool is_only_moved(anynpu_dtype dtype) {
  return dtype == ANYNPU_INT16 || dtype == ANYNPU_UINT16 || dtype == ANYNPU_UINT32 ||
         dtype == ANYNPU_UINT64;
}

}  // namespace

bool supports_collective(anynpu_comm* comm, anynpu_collective_kind kind, anynpu_dtype dtype,
                         anynpu_reduce_op reduce, int32_t uneven) {
  if (uneven != 0 || !sdk::has_nccl_form(kind) || !type_for(*comm, dtype)) return false;
  return !reduces(kind) || (!is_only_moved(dtype) && op_for(*comm, dtype, reduce));
}

void launch_collective(anynpu_comm* comm, const Collective* collective, const anynpu_call* call) {
  const anynpu_dtype dtype = collective->dtype;
  if (!supports_collective(comm, collective->kind, dtype, collective->reduce, 0)) {
    fail(ANYNPU_UNSUPPORTED, "CNCL has no such collective");
  }
  comm->launch(*collective, *type_for(*comm, dtype),
               op_for(*comm, dtype, collective->reduce).value_or(cnclSum), *call);
}

void transfer(anynpu_comm* comm, const Message* messages, size_t count, const anynpu_call* call) {
  comm->transfer({messages, count}, *call);
}

}  // namespace anynpu::cambricon
