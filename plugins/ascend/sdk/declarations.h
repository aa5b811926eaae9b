// The parts of CANN that the plugin uses. check.cpp compares them with a real SDK's headers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "anynpu/sdk_library.h"

namespace anynpu::ascend {

// ---- The runtime ----

using aclError = int32_t;
using aclrtContext = void*;
using aclrtStream = void*;
using aclrtEvent = void*;
using aclrtNotify = void*;
using aclrtMemcpyKind = int32_t;
using aclrtMemMallocPolicy = int32_t;
using aclrtMemAttr = int32_t;
using aclrtStreamStatus = int32_t;
using aclrtEventRecordedStatus = int32_t;
using aclSysParamOpt = int32_t;
using aclDataType = int32_t;
using aclFormat = int32_t;
using aclCANNPackageName = int32_t;

struct aclCANNPackageVersion {
  char version[128];
  char parts[384];
};

#define ACL_CONSTANTS(X)                                             \
  X(aclError, ACL_SUCCESS, 0)                                        \
  X(aclError, ACL_ERROR_REPEAT_INITIALIZE, 100002)                   \
  X(aclError, ACL_ERROR_RT_CONTEXT_NULL, 107002)                     \
  X(aclError, ACL_ERROR_RT_MEMORY_ALLOCATION, 207001)                \
  X(aclrtMemcpyKind, ACL_MEMCPY_HOST_TO_DEVICE, 1)                   \
  X(aclrtMemcpyKind, ACL_MEMCPY_DEVICE_TO_HOST, 2)                   \
  X(aclrtMemcpyKind, ACL_MEMCPY_DEVICE_TO_DEVICE, 3)                 \
  X(aclrtMemMallocPolicy, ACL_MEM_MALLOC_HUGE_FIRST, 0)              \
  X(aclrtMemAttr, ACL_HBM_MEM, 1)                                    \
  X(aclrtStreamStatus, ACL_STREAM_STATUS_COMPLETE, 0)                \
  X(aclrtEventRecordedStatus, ACL_EVENT_RECORDED_STATUS_COMPLETE, 1) \
  X(aclSysParamOpt, ACL_OPT_DETERMINISTIC, 0)                        \
  X(aclCANNPackageName, ACL_PKG_NAME_CANN, 0)                        \
  X(aclFormat, ACL_FORMAT_ND, 2)                                     \
  X(aclDataType, ACL_FLOAT, 0)                                       \
  X(aclDataType, ACL_FLOAT16, 1)                                     \
  X(aclDataType, ACL_INT8, 2)                                        \
  X(aclDataType, ACL_INT32, 3)                                       \
  X(aclDataType, ACL_UINT8, 4)                                       \
  X(aclDataType, ACL_INT16, 6)                                       \
  X(aclDataType, ACL_INT64, 9)                                       \
  X(aclDataType, ACL_DOUBLE, 11)                                     \
  X(aclDataType, ACL_BOOL, 12)                                       \
  X(aclDataType, ACL_BF16, 27)

// The SDK has these as macros, whose names we can't share: our name, theirs, the value.
#define ACL_MACROS(X)                       \
  X(kEventSync, ACL_EVENT_SYNC, 1)          \
  X(kEventTimeLine, ACL_EVENT_TIME_LINE, 8) \
  X(kStopOnFailure, ACL_STOP_ON_FAILURE, 1) \
  X(kDumpArguments, ACL_OP_DUMP_OP_AICORE_ARGS, 1)

// Since CANN 9.
#define ACL_MX_CONSTANTS(X)             \
  X(aclDataType, ACL_FLOAT8_E4M3FN, 36) \
  X(aclDataType, ACL_FLOAT8_E8M0, 37)   \
  X(aclDataType, ACL_FLOAT4_E2M1, 40)

#define ACL_FUNCTIONS(X)                                                                   \
  X(kRequired, aclError(const char*), aclInit)                                             \
  X(kRequired, const char*(), aclGetRecentErrMsg)                                          \
  X(kOptional, aclError(aclCANNPackageName, aclCANNPackageVersion*), aclsysGetCANNVersion) \
  X(kOptional, aclError(char*, char*), aclsysGetVersionStr)                                \
  X(kRequired, const char*(), aclrtGetSocName)                                             \
  X(kRequired, aclError(uint32_t*), aclrtGetDeviceCount)                                   \
  X(kRequired, aclError(int32_t), aclrtSetDevice)                                          \
  X(kRequired, aclError(int32_t*), aclrtGetDevice)                                         \
  X(kRequired, aclError(aclrtContext*), aclrtGetCurrentContext)                            \
  X(kRequired, aclError(aclrtContext), aclrtSetCurrentContext)                             \
  X(kOptional, aclError(aclSysParamOpt, int64_t), aclrtSetSysParamOpt)                     \
  X(kRequired, aclError(aclSysParamOpt, int64_t), aclrtCtxSetSysParamOpt)                  \
  X(kRequired, aclError(int32_t), aclrtSynchronizeDeviceWithTimeout)                       \
  X(kRequired, aclError(aclrtMemAttr, size_t*, size_t*), aclrtGetMemInfo)                  \
  X(kRequired, aclError(void**, size_t, aclrtMemMallocPolicy), aclrtMalloc)                \
  X(kRequired, aclError(void*), aclrtFree)                                                 \
  X(kRequired, aclError(void**, size_t), aclrtMallocHost)                                  \
  X(kRequired, aclError(void*), aclrtFreeHost)                                             \
  X(kRequired, aclError(void*, size_t, const void*, size_t, aclrtMemcpyKind, aclrtStream), \
    aclrtMemcpyAsync)                                                                      \
  X(kRequired, aclError(void*, size_t, int32_t, size_t, aclrtStream), aclrtMemsetAsync)    \
  X(kRequired, aclError(aclrtStream*), aclrtCreateStream)                                  \
  X(kRequired, aclError(aclrtStream, uint64_t), aclrtSetStreamFailureMode)                 \
  X(kRequired, aclError(aclrtStream), aclrtDestroyStream)                                  \
  X(kRequired, aclError(aclrtStream, aclrtStreamStatus*), aclrtStreamQuery)                \
  X(kRequired, aclError(aclrtStream, int32_t), aclrtSynchronizeStreamWithTimeout)          \
  X(kRequired, aclError(aclrtStream, aclrtEvent), aclrtStreamWaitEvent)                    \
  X(kOptional, aclError(aclrtStream), aclrtStreamAbort)                                    \
  X(kOptional, aclError(aclrtNotify*, uint64_t), aclrtCreateNotify)                        \
  X(kOptional, aclError(aclrtNotify), aclrtDestroyNotify)                                  \
  X(kOptional, aclError(aclrtNotify, aclrtStream), aclrtRecordNotify)                      \
  X(kOptional, aclError(aclrtNotify, aclrtStream, uint32_t), aclrtWaitAndResetNotify)      \
  X(kRequired, aclError(aclrtEvent*, uint32_t), aclrtCreateEventExWithFlag)                \
  X(kRequired, aclError(aclrtEvent), aclrtDestroyEvent)                                    \
  X(kRequired, aclError(aclrtEvent, aclrtStream), aclrtRecordEvent)                        \
  X(kRequired, aclError(aclrtEvent, aclrtEventRecordedStatus*), aclrtQueryEventStatus)     \
  X(kRequired, aclError(aclrtEvent, int32_t), aclrtSynchronizeEventWithTimeout)            \
  X(kRequired, aclError(float*, aclrtEvent, aclrtEvent), aclrtEventElapsedTime)

#define DUMP_FUNCTIONS(X)                                           \
  X(kOptional, aclError(uint32_t, const char*), aclopStartDumpArgs) \
  X(kOptional, aclError(uint32_t), aclopStopDumpArgs)

// ---- HCCL ----

using HcclResult = int32_t;
using HcclComm = void*;
using HcclDataType = int32_t;
using HcclReduceOp = int32_t;
using HcclSendRecvType = int32_t;
using HcclConfig = int32_t;

union HcclConfigValue {
  int32_t value;
};
struct HcclRootInfo {
  char internal[4108];
};
struct HcclSendRecvItem {
  HcclSendRecvType sendRecvType;
  void* buf;
  uint64_t count;
  HcclDataType dataType;
  uint32_t remoteRank;
};

#define HCCL_CONSTANTS(X)                   \
  X(HcclResult, HCCL_SUCCESS, 0)            \
  X(HcclResult, HCCL_E_MEMORY, 3)           \
  X(HcclResult, HCCL_E_TIMEOUT, 9)          \
  X(HcclResult, HCCL_E_REMOTE, 21)          \
  X(HcclDataType, HCCL_DATA_TYPE_INT8, 0)   \
  X(HcclDataType, HCCL_DATA_TYPE_INT16, 1)  \
  X(HcclDataType, HCCL_DATA_TYPE_INT32, 2)  \
  X(HcclDataType, HCCL_DATA_TYPE_FP16, 3)   \
  X(HcclDataType, HCCL_DATA_TYPE_FP32, 4)   \
  X(HcclDataType, HCCL_DATA_TYPE_INT64, 5)  \
  X(HcclDataType, HCCL_DATA_TYPE_UINT64, 6) \
  X(HcclDataType, HCCL_DATA_TYPE_UINT8, 7)  \
  X(HcclDataType, HCCL_DATA_TYPE_UINT16, 8) \
  X(HcclDataType, HCCL_DATA_TYPE_UINT32, 9) \
  X(HcclDataType, HCCL_DATA_TYPE_FP64, 10)  \
  X(HcclDataType, HCCL_DATA_TYPE_BFP16, 11) \
  X(HcclReduceOp, HCCL_REDUCE_SUM, 0)       \
  X(HcclReduceOp, HCCL_REDUCE_PROD, 1)      \
  X(HcclReduceOp, HCCL_REDUCE_MAX, 2)       \
  X(HcclReduceOp, HCCL_REDUCE_MIN, 3)       \
  X(HcclSendRecvType, HCCL_SEND, 0)         \
  X(HcclSendRecvType, HCCL_RECV, 1)         \
  X(HcclConfig, HCCL_DETERMINISTIC, 0)      \
  X(uint32_t, COMM_NAME_MAX_LENGTH, 128)

#define HCCL_QUEUED(...) HcclResult(__VA_ARGS__, HcclComm, aclrtStream)

#define HCCL_FUNCTIONS(X)                                                                          \
  X(kRequired, const char*(HcclResult), HcclGetErrorString)                                        \
  X(kRequired, HcclResult(HcclConfig, HcclConfigValue), HcclSetConfig)                             \
  X(kRequired, HcclResult(HcclRootInfo*), HcclGetRootInfo)                                         \
  X(kRequired, HcclResult(uint32_t, const HcclRootInfo*, uint32_t, HcclComm*),                     \
    HcclCommInitRootInfo)                                                                          \
  X(kRequired, HcclResult(uint32_t, int32_t*, HcclComm*), HcclCommInitAll)                         \
  X(kRequired, HcclResult(HcclComm), HcclCommDestroy)                                              \
  X(kRequired, HcclResult(HcclComm, char*), HcclGetCommName)                                       \
  X(kRequired, HcclResult(HcclComm, HcclResult*), HcclGetCommAsyncError)                           \
  X(kRequired, HcclResult(HcclComm, aclrtStream), HcclBarrier)                                     \
  X(kRequired, HCCL_QUEUED(void*, uint64_t, HcclDataType, uint32_t), HcclBroadcast)                \
  X(kRequired, HCCL_QUEUED(void*, void*, uint64_t, HcclDataType, HcclReduceOp), HcclAllReduce)     \
  X(kRequired, HCCL_QUEUED(void*, void*, uint64_t, HcclDataType, HcclReduceOp, uint32_t),          \
    HcclReduce)                                                                                    \
  X(kRequired, HCCL_QUEUED(void*, void*, uint64_t, HcclDataType), HcclAllGather)                   \
  X(kOptional, HCCL_QUEUED(void*, uint64_t, void*, const void*, const void*, HcclDataType),        \
    HcclAllGatherV)                                                                                \
  X(kRequired, HCCL_QUEUED(void*, void*, uint64_t, HcclDataType, HcclReduceOp), HcclReduceScatter) \
  X(kOptional,                                                                                     \
    HCCL_QUEUED(void*, const void*, const void*, void*, uint64_t, HcclDataType, HcclReduceOp),     \
    HcclReduceScatterV)                                                                            \
  X(kRequired,                                                                                     \
    HCCL_QUEUED(const void*, const void*, const void*, HcclDataType, const void*, const void*,     \
                const void*, HcclDataType),                                                        \
    HcclAlltoAllV)                                                                                 \
  X(kRequired, HCCL_QUEUED(HcclSendRecvItem*, uint32_t), HcclBatchSendRecv)

// ---- aclnn ----

using aclnnStatus = int32_t;
struct aclTensor;
struct aclScalar;
struct aclIntArray;
struct aclOpExecutor;

#define NNOPBASE_FUNCTIONS(X)                                                             \
  X(kRequired,                                                                            \
    aclTensor*(const int64_t*, uint64_t, aclDataType, const int64_t*, int64_t, aclFormat, \
               const int64_t*, uint64_t, void*),                                          \
    aclCreateTensor)                                                                      \
  X(kRequired, aclScalar*(void*, aclDataType), aclCreateScalar)                           \
  X(kRequired, aclIntArray*(const int64_t*, uint64_t), aclCreateIntArray)                 \
  X(kRequired, aclnnStatus(const aclIntArray*), aclDestroyIntArray)                       \
  X(kRequired, aclnnStatus(const aclTensor*), aclDestroyTensor)                           \
  X(kRequired, aclnnStatus(const aclScalar*), aclDestroyScalar)                           \
  X(kRequired, aclnnStatus(aclOpExecutor*), aclDestroyAclOpExecutor)

// An operator is two functions: one plans the call from these parameters, one queues the plan.
#define ACLNN_OPERATOR(X, need, name, ...)                                              \
  X(need, aclnnStatus(__VA_ARGS__, uint64_t*, aclOpExecutor**), name##GetWorkspaceSize) \
  X(need, aclnnStatus(void*, uint64_t, aclOpExecutor*, aclrtStream), name)
#define ACLNN_BINARY(X, name) \
  ACLNN_OPERATOR(X, kRequired, name, const aclTensor*, const aclTensor*, aclTensor*)
#define ACLNN_REDUCING_MATMUL(X, name)                                                     \
  ACLNN_OPERATOR(X, kOptional, name, const aclTensor*, const aclTensor*, const aclTensor*, \
                 const char*, const char*, int64_t, int64_t, const aclTensor*)

#define OPAPI_FUNCTIONS(X)                                                                        \
  ACLNN_OPERATOR(X, kRequired, aclnnInplaceCopy, aclTensor*, const aclTensor*)                    \
  ACLNN_OPERATOR(X, kRequired, aclnnInplaceFillScalar, aclTensor*, const aclScalar*)              \
  ACLNN_OPERATOR(X, kRequired, aclnnAdd, const aclTensor*, const aclTensor*, const aclScalar*,    \
                 aclTensor*)                                                                      \
  ACLNN_OPERATOR(X, kRequired, aclnnMuls, const aclTensor*, const aclScalar*, aclTensor*)         \
  ACLNN_BINARY(X, aclnnMul)                                                                       \
  ACLNN_BINARY(X, aclnnDiv)                                                                       \
  ACLNN_BINARY(X, aclnnMaximum)                                                                   \
  ACLNN_BINARY(X, aclnnMinimum)                                                                   \
  ACLNN_BINARY(X, aclnnBitwiseAndTensor)                                                          \
  ACLNN_BINARY(X, aclnnBitwiseOrTensor)                                                           \
  ACLNN_BINARY(X, aclnnBitwiseXorTensor)                                                          \
  ACLNN_OPERATOR(X, kRequired, aclnnMatmul, const aclTensor*, const aclTensor*, aclTensor*,       \
                 int8_t)                                                                          \
  ACLNN_OPERATOR(X, kRequired, aclnnAddmm, const aclTensor*, const aclTensor*, const aclTensor*,  \
                 const aclScalar*, const aclScalar*, aclTensor*, int8_t)                          \
  ACLNN_REDUCING_MATMUL(X, aclnnMatmulAllReduce)                                                  \
  ACLNN_REDUCING_MATMUL(X, aclnnMatmulReduceScatter)                                              \
  ACLNN_OPERATOR(X, kOptional, aclnnAllGatherMatmul, const aclTensor*, const aclTensor*,          \
                 const aclTensor*, const char*, int64_t, int64_t, int64_t, const aclTensor*,      \
                 const aclTensor*)                                                                \
  ACLNN_OPERATOR(X, kOptional, aclnnQuantMatmulV5, const aclTensor*, const aclTensor*,            \
                 const aclTensor*, const aclTensor*, const aclTensor*, const aclTensor*,          \
                 const aclTensor*, const aclTensor*, const aclTensor*, bool, bool, int64_t,       \
                 aclTensor*)                                                                      \
  ACLNN_OPERATOR(X, kOptional, aclnnAmax, const aclTensor*, const aclIntArray*, bool, aclTensor*) \
  ACLNN_OPERATOR(X, kOptional, aclnnRmsNorm, const aclTensor*, const aclTensor*, double,          \
                 const aclTensor*, const aclTensor*)                                              \
  ACLNN_OPERATOR(X, kOptional, aclnnRmsNormGrad, const aclTensor*, const aclTensor*,              \
                 const aclTensor*, const aclTensor*, const aclTensor*, const aclTensor*)          \
  ACLNN_OPERATOR(X, kOptional, aclnnCast, const aclTensor*, aclDataType, aclTensor*)

ACL_CONSTANTS(ANYNPU_SDK_CONSTANT)
ACL_MX_CONSTANTS(ANYNPU_SDK_CONSTANT)
HCCL_CONSTANTS(ANYNPU_SDK_CONSTANT)
#define ACL_DEFINE_FLAG(ours, theirs, value) inline constexpr uint32_t ours = value;
ACL_MACROS(ACL_DEFINE_FLAG)

ANYNPU_SDK_TABLE(Acl, ACL_FUNCTIONS);
ANYNPU_SDK_TABLE(AclDump, DUMP_FUNCTIONS);
ANYNPU_SDK_TABLE(Hccl, HCCL_FUNCTIONS);
ANYNPU_SDK_TABLE(Nnopbase, NNOPBASE_FUNCTIONS);
ANYNPU_SDK_TABLE(Opapi, OPAPI_FUNCTIONS);

}  // namespace anynpu::ascend
