// What the plugin uses of Neuware, under Neuware's names. Where two names are listed, the first
// is CNToolkit 4's.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "anynpu/plugin.h"
#include "anynpu/sdk_library.h"

namespace anynpu::cambricon {

// ---- CNRT, the runtime ----

enum class cnrtRet_t : int32_t {};
enum class cnrtMemTransDir_t : int32_t {};
enum class cnrtDeviceAttr_t : int32_t {};
using cnrtQueue_t = anynpu_stream*;
using cnrtNotifier_t = anynpu_event*;

#define CNRT_CONSTANTS(X)                                \
  X(cnrtRet_t, cnrtErrorNotReady, 1)                     \
  X(cnrtRet_t, cnrtErrorNoDevice, 100004)                \
  X(cnrtRet_t, cnrtErrorNoMem, 100100)                   \
  X(cnrtRet_t, cnrtErrorBusy, 632014)                    \
  X(cnrtMemTransDir_t, cnrtMemcpyHostToDev, 0)           \
  X(cnrtMemTransDir_t, cnrtMemcpyDevToDev, 1)            \
  X(cnrtMemTransDir_t, cnrtMemcpyDevToHost, 2)           \
  X(cnrtDeviceAttr_t, cnrtAttrComputeCapabilityMajor, 1) \
  X(cnrtDeviceAttr_t, cnrtAttrComputeCapabilityMinor, 2) \
  X(cnrtDeviceAttr_t, cnrtAttrBF16ComputingSupported, 7) \
  X(unsigned, CNRT_NOTIFIER_DEFAULT, 0)                  \
  X(unsigned, CNRT_NOTIFIER_DISABLE_TIMING_ALL, 4)

// clang-format off
#define CNRT_FUNCTIONS(X)                                                                         \
  X(kRequired, cnrtRet_t(int*, int*, int*), cnrtGetLibVersion)                                    \
  X(kRequired, const char*(cnrtRet_t), cnrtGetErrorStr)                                           \
  X(kRequired, cnrtRet_t(), cnrtGetLastError)                                                     \
  X(kRequired, cnrtRet_t(unsigned*), cnrtGetDeviceCount)                                          \
  X(kRequired, cnrtRet_t(int), cnrtSetDevice)                                                     \
  X(kRequired, cnrtRet_t(int*), cnrtGetDevice)                                                    \
  X(kRequired, cnrtRet_t(), cnrtSyncDevice)                                                       \
  X(kRequired, cnrtRet_t(int*, cnrtDeviceAttr_t, int), cnrtDeviceGetAttribute)                    \
  X(kRequired, cnrtRet_t(size_t*, size_t*), cnrtMemGetInfo)                                       \
  X(kRequired, cnrtRet_t(void**, size_t), cnrtMalloc)                                             \
  X(kRequired, cnrtRet_t(void*), cnrtFree)                                                        \
  X(kRequired, cnrtRet_t(void**, size_t), cnrtHostMalloc)                                         \
  X(kRequired, cnrtRet_t(void*), cnrtFreeHost)                                                    \
  X(kRequired, cnrtRet_t(void*, void*, size_t, cnrtMemTransDir_t), cnrtMemcpy)                    \
  X(kRequired, cnrtRet_t(void*, void*, size_t, cnrtQueue_t, cnrtMemTransDir_t),                   \
    cnrtMemcpyAsync_V3, cnrtMemcpyAsync_V2, cnrtMemcpyAsync)                                      \
  X(kRequired, cnrtRet_t(void*, int, size_t, cnrtQueue_t), cnrtMemsetAsync)                       \
  X(kRequired, cnrtRet_t(cnrtQueue_t*), cnrtQueueCreate)                                          \
  X(kRequired, cnrtRet_t(int*, int*), cnrtDeviceGetQueuePriorityRange)                            \
  X(kRequired, cnrtRet_t(cnrtQueue_t*, unsigned, int), cnrtQueueCreateWithPriority)               \
  X(kRequired, cnrtRet_t(cnrtQueue_t), cnrtQueueDestroy)                                          \
  X(kRequired, cnrtRet_t(cnrtQueue_t), cnrtQueueQuery)                                            \
  X(kRequired, cnrtRet_t(cnrtQueue_t), cnrtQueueSync)                                             \
  X(kRequired, cnrtRet_t(cnrtNotifier_t, cnrtQueue_t, unsigned), cnrtQueueWaitNotifier)           \
  X(kRequired, cnrtRet_t(cnrtNotifier_t*, unsigned), cnrtNotifierCreateWithFlags)                 \
  X(kRequired, cnrtRet_t(cnrtNotifier_t), cnrtNotifierDestroy)                                    \
  X(kRequired, cnrtRet_t(cnrtNotifier_t, cnrtQueue_t), cnrtPlaceNotifier)                         \
  X(kRequired, cnrtRet_t(cnrtNotifier_t), cnrtQueryNotifier)                                      \
  X(kRequired, cnrtRet_t(cnrtNotifier_t), cnrtWaitNotifier)                                       \
  X(kRequired, cnrtRet_t(cnrtNotifier_t, cnrtNotifier_t, float*), cnrtNotifierElapsedTime)
// clang-format on

CNRT_CONSTANTS(ANYNPU_SDK_CONSTANT)
ANYNPU_SDK_TABLE(Cnrt, CNRT_FUNCTIONS);

// ---- CNCL, the collectives ----

enum class cnclResult_t : int32_t {};
enum class cnclDataType_t : int32_t {};
enum class cnclReduceOp_t : int32_t {};
using cnclComm_t = struct cnclComm*;

struct cnclCliqueId {
  std::array<char, 128> data;
  uint64_t hash;
};

#define CNCL_CONSTANTS(X)                         \
  X(cnclResult_t, CNCL_RET_ASYNC_IN_PROGRESS, 6)  \
  X(cnclResult_t, CNCL_RET_ERR_CNRT_MALLOC, 0x33) \
  X(cnclDataType_t, cnclFloat16, 0x10)            \
  X(cnclDataType_t, cnclBfloat16, 0x11)           \
  X(cnclDataType_t, cnclFloat32, 0x12)            \
  X(cnclDataType_t, cnclInt8, 0x20)               \
  X(cnclDataType_t, cnclInt16, 0x21)              \
  X(cnclDataType_t, cnclInt32, 0x22)              \
  X(cnclDataType_t, cnclInt64, 0x23)              \
  X(cnclDataType_t, cnclUint8, 0x30)              \
  X(cnclDataType_t, cnclUint16, 0x31)             \
  X(cnclDataType_t, cnclUint32, 0x32)             \
  X(cnclDataType_t, cnclUint64, 0x33)             \
  X(cnclReduceOp_t, cnclSum, 0)                   \
  X(cnclReduceOp_t, cnclProd, 1)                  \
  X(cnclReduceOp_t, cnclMax, 2)                   \
  X(cnclReduceOp_t, cnclMin, 3)

// clang-format off
#define CNCL_FUNCTIONS(X)                                                                         \
  X(kRequired, cnclResult_t(int*, int*, int*), cnclGetLibVersion)                                 \
  X(kRequired, const char*(cnclResult_t), cnclGetErrorStr)                                        \
  X(kRequired, cnclResult_t(cnclCliqueId*), cnclGetCliqueId)                                      \
  X(kRequired, cnclResult_t(cnclComm_t*, int, const int*, const int*, int, cnclCliqueId*),        \
    cnclInitComms)                                                                                \
  X(kRequired, cnclResult_t(cnclComm_t), cnclFreeComm)                                            \
  X(kRequired, cnclResult_t(cnclComm_t), cnclAbortComm)                                           \
  X(kRequired, cnclResult_t(cnclComm_t), cnclGetCommAsyncError)                                   \
  X(kRequired, cnclResult_t(const void*, void*, size_t, cnclDataType_t, int, cnclComm_t,          \
                            cnrtQueue_t), cnclBroadcast)                                          \
  X(kRequired, cnclResult_t(const void*, void*, size_t, cnclDataType_t, cnclReduceOp_t,           \
                            cnclComm_t, cnrtQueue_t), cnclAllReduce)                              \
  X(kRequired, cnclResult_t(const void*, void*, size_t, cnclDataType_t, cnclReduceOp_t, int,      \
                            cnclComm_t, cnrtQueue_t), cnclReduce)                                 \
  X(kRequired, cnclResult_t(const void*, void*, size_t, cnclDataType_t, cnclComm_t,               \
                            cnrtQueue_t), cnclAllGather)                                          \
  X(kRequired, cnclResult_t(const void*, void*, size_t, cnclDataType_t, cnclReduceOp_t,           \
                            cnclComm_t, cnrtQueue_t), cnclReduceScatter)                          \
  X(kRequired, cnclResult_t(void*, size_t, cnclDataType_t, int, cnclComm_t, cnrtQueue_t),         \
    cnclSend)                                                                                     \
  X(kRequired, cnclResult_t(void*, size_t, cnclDataType_t, int, cnclComm_t, cnrtQueue_t),         \
    cnclRecv)                                                                                     \
  X(kRequired, cnclResult_t(), cnclGroupStart)                                                    \
  X(kRequired, cnclResult_t(), cnclGroupEnd)
// clang-format on

CNCL_CONSTANTS(ANYNPU_SDK_CONSTANT)
ANYNPU_SDK_TABLE(Cncl, CNCL_FUNCTIONS);

// ---- CNNL, the kernels ----

enum class cnnlStatus_t : int32_t {};
enum class cnnlDataType_t : int32_t {};
enum class cnnlCastDataType_t : int32_t {};
enum class cnnlTensorLayout_t : int32_t {};
enum class cnnlMatMulDescAttribute_t : int32_t {};
enum class cnnlOpTensorDesc_t : int32_t {};
enum class cnnlNanPropagation_t : int32_t {};
using cnnlHandle_t = struct cnnlContext*;
using cnnlTensorDescriptor_t = struct cnnlTensorStruct*;
using cnnlOpTensorDescriptor_t = struct cnnlOpTensorStruct*;
using cnnlNormDescriptor_t = struct cnnlNormStruct*;
using cnnlMatMulDescriptor_t = struct cnnlMatMulStruct*;
using cnnlMatMulAlgo_t = struct cnnlMatMulAlgoStruct*;
using cnnlMatMulPrefer_t = struct cnnlMatMulPrefer*;
using cnnlMatMulHeuristicResult_t = struct cnnlMatMulHeuristicResult*;

#define CNNL_CONSTANTS(X)                                        \
  X(cnnlStatus_t, CNNL_STATUS_ALLOC_FAILED, 2)                   \
  X(cnnlStatus_t, CNNL_STATUS_BAD_PARAM, 3)                      \
  X(cnnlStatus_t, CNNL_STATUS_ARCH_MISMATCH, 5)                  \
  X(cnnlStatus_t, CNNL_STATUS_NOT_SUPPORTED, 7)                  \
  X(cnnlTensorLayout_t, CNNL_LAYOUT_ARRAY, 4)                    \
  X(cnnlDataType_t, CNNL_DTYPE_HALF, 1)                          \
  X(cnnlDataType_t, CNNL_DTYPE_FLOAT, 2)                         \
  X(cnnlDataType_t, CNNL_DTYPE_INT32, 6)                         \
  X(cnnlDataType_t, CNNL_DTYPE_UINT8, 7)                         \
  X(cnnlDataType_t, CNNL_DTYPE_INT16, 4)                         \
  X(cnnlDataType_t, CNNL_DTYPE_INT64, 9)                         \
  X(cnnlDataType_t, CNNL_DTYPE_BFLOAT16, 17)                     \
  X(cnnlCastDataType_t, CNNL_CAST_HALF_TO_FLOAT_INF, 129)        \
  X(cnnlMatMulDescAttribute_t, CNNL_MATMUL_DESC_COMPUTE_TYPE, 0) \
  X(cnnlMatMulDescAttribute_t, CNNL_MATMUL_DESC_TRANSA, 3)       \
  X(cnnlMatMulDescAttribute_t, CNNL_MATMUL_DESC_TRANSB, 4)       \
  X(cnnlMatMulDescAttribute_t, CNNL_MATMUL_ALLOW_TF32, 10)       \
  X(cnnlMatMulDescAttribute_t, CNNL_MATMUL_USE_BETA, 11)         \
  X(cnnlOpTensorDesc_t, CNNL_OP_TENSOR_ADD, 0)                   \
  X(cnnlNanPropagation_t, CNNL_NOT_PROPAGATE_NAN, 0)

// A tensor among a kernel's parameters.
#define CNNL_IN cnnlTensorDescriptor_t, const void*
#define CNNL_OUT cnnlTensorDescriptor_t, void*

// clang-format off
#define CNNL_FUNCTIONS(X)                                                                         \
  X(kRequired, void(int*, int*, int*), cnnlGetLibVersion)                                         \
  X(kRequired, const char*(cnnlStatus_t), cnnlGetErrorString)                                     \
  X(kRequired, cnnlStatus_t(cnnlHandle_t*), cnnlCreate)                                           \
  X(kRequired, cnnlStatus_t(cnnlHandle_t, cnrtQueue_t), cnnlSetQueue)                             \
  X(kRequired, cnnlStatus_t(cnnlTensorDescriptor_t*), cnnlCreateTensorDescriptor)                 \
  X(kRequired, cnnlStatus_t(cnnlTensorDescriptor_t), cnnlDestroyTensorDescriptor)                 \
  X(kRequired, cnnlStatus_t(cnnlTensorDescriptor_t, cnnlTensorLayout_t, cnnlDataType_t, int,      \
                            const int64_t*, const int64_t*), cnnlSetTensorDescriptorEx_v2)        \
  X(kRequired, cnnlStatus_t(cnnlHandle_t, cnnlTensorDescriptor_t, cnnlTensorDescriptor_t,         \
                            size_t*), cnnlGetCopyWorkspaceSize)                                   \
  X(kRequired, cnnlStatus_t(cnnlHandle_t, cnnlTensorDescriptor_t, const void*,                    \
                            cnnlTensorDescriptor_t, void*, void*, size_t), cnnlCopy_v2)           \
  X(kOptional, cnnlStatus_t(cnnlHandle_t, cnnlTensorDescriptor_t, const void*,                    \
                            cnnlCastDataType_t, cnnlTensorDescriptor_t, void*), cnnlCastDataType) \
  X(kRequired, cnnlStatus_t(cnnlOpTensorDescriptor_t*), cnnlCreateOpTensorDescriptor)             \
  X(kRequired, cnnlStatus_t(cnnlOpTensorDescriptor_t), cnnlDestroyOpTensorDescriptor)             \
  X(kRequired, cnnlStatus_t(cnnlOpTensorDescriptor_t, cnnlOpTensorDesc_t, cnnlDataType_t,         \
                            cnnlNanPropagation_t), cnnlSetOpTensorDescriptor)                     \
  X(kRequired, cnnlStatus_t(cnnlHandle_t, cnnlTensorDescriptor_t, cnnlTensorDescriptor_t,         \
                            cnnlTensorDescriptor_t, size_t*), cnnlGetOpTensorWorkspaceSize)       \
  X(kRequired, cnnlStatus_t(cnnlHandle_t, cnnlOpTensorDescriptor_t, const void*,                  \
                            cnnlTensorDescriptor_t, const void*, const void*,                     \
                            cnnlTensorDescriptor_t, const void*, void*, size_t, const void*,      \
                            cnnlTensorDescriptor_t, void*), cnnlOpTensor)                         \
  X(kRequired, cnnlStatus_t(cnnlHandle_t, cnnlTensorDescriptor_t, size_t*),                       \
    cnnlGetMaximumWorkspaceSize)                                                                  \
  X(kRequired, cnnlStatus_t(cnnlHandle_t, cnnlTensorDescriptor_t, const void*,                    \
                            cnnlTensorDescriptor_t, const void*, cnnlTensorDescriptor_t, void*,   \
                            void*, size_t), cnnlMaximum)                                          \
  X(kOptional, cnnlStatus_t(cnnlHandle_t, cnnlTensorDescriptor_t, size_t*),                       \
    cnnlGetMinimumWorkspaceSize)                                                                  \
  X(kOptional, cnnlStatus_t(cnnlHandle_t, cnnlTensorDescriptor_t, const void*,                    \
                            cnnlTensorDescriptor_t, const void*, cnnlTensorDescriptor_t, void*,   \
                            void*, size_t), cnnlMinimum)                                          \
  X(kOptional, cnnlStatus_t(cnnlHandle_t, const cnnlTensorDescriptor_t*, const void* const*,      \
                            uint32_t, cnnlTensorDescriptor_t, void*), cnnlMulN)                   \
  X(kOptional, cnnlStatus_t(cnnlNormDescriptor_t*), cnnlCreateNormDesc)                           \
  X(kOptional, cnnlStatus_t(cnnlNormDescriptor_t), cnnlDestroyNormDesc)                           \
  X(kOptional, cnnlStatus_t(cnnlHandle_t, int, cnnlTensorDescriptor_t, size_t*),                  \
    cnnlGetRmsNormOpWorkspaceSize)                                                                \
  X(kOptional, cnnlStatus_t(cnnlHandle_t, cnnlTensorDescriptor_t, int, size_t*),                  \
    cnnlGetRmsNormBackwardWorkspaceSize)                                                          \
  X(kOptional, cnnlStatus_t(cnnlHandle_t, int, CNNL_IN, CNNL_IN, const void*, float, void*,       \
                            size_t, CNNL_OUT, CNNL_OUT), cnnlRmsNormForward)                      \
  X(kOptional, cnnlStatus_t(cnnlHandle_t, int, float, cnnlNormDescriptor_t, CNNL_IN, CNNL_IN,     \
                            const void*, void*, size_t, CNNL_OUT, CNNL_OUT),                      \
    cnnlRmsNormForward_v2)                                                                        \
  X(kOptional, cnnlStatus_t(cnnlHandle_t, int, CNNL_IN, CNNL_IN, CNNL_IN, CNNL_IN, void*, size_t, \
                            CNNL_OUT, CNNL_OUT, void*), cnnlRmsNormBackward)                      \
  X(kOptional, cnnlStatus_t(cnnlHandle_t, int, cnnlNormDescriptor_t, CNNL_IN, CNNL_IN, CNNL_IN,   \
                            CNNL_IN, void*, size_t, CNNL_OUT, CNNL_OUT, void*),                   \
    cnnlRmsNormBackward_v2)                                                                       \
  X(kRequired, cnnlStatus_t(cnnlMatMulDescriptor_t*),                                             \
    cnnlCreateMatMulDescriptor, cnnlMatMulDescCreate)                                             \
  X(kRequired, cnnlStatus_t(cnnlMatMulDescriptor_t),                                              \
    cnnlDestroyMatMulDescriptor, cnnlMatMulDescDestroy)                                           \
  X(kRequired, cnnlStatus_t(cnnlMatMulAlgo_t*), cnnlCreateMatMulAlgo, cnnlMatMulAlgoCreate)       \
  X(kRequired, cnnlStatus_t(cnnlMatMulAlgo_t), cnnlDestroyMatMulAlgo, cnnlMatMulAlgoDestroy)      \
  X(kRequired, cnnlStatus_t(cnnlMatMulHeuristicResult_t*), cnnlCreateMatMulHeuristicResult)       \
  X(kRequired, cnnlStatus_t(cnnlMatMulHeuristicResult_t), cnnlDestroyMatMulHeuristicResult)       \
  X(kRequired, cnnlStatus_t(cnnlMatMulDescriptor_t, cnnlMatMulDescAttribute_t, const void*,       \
                            size_t), cnnlSetMatMulDescAttr)                                       \
  X(kRequired, cnnlStatus_t(cnnlHandle_t, cnnlMatMulDescriptor_t, cnnlTensorDescriptor_t,         \
                            cnnlTensorDescriptor_t, cnnlTensorDescriptor_t,                       \
                            cnnlTensorDescriptor_t, cnnlMatMulPrefer_t, int,                      \
                            cnnlMatMulHeuristicResult_t*, int*), cnnlGetMatMulAlgoHeuristic)      \
  X(kRequired, cnnlStatus_t(cnnlMatMulHeuristicResult_t, cnnlMatMulAlgo_t, size_t*),              \
    cnnlGetMatMulHeuristicResult)                                                                 \
  X(kRequired, cnnlStatus_t(cnnlHandle_t, cnnlMatMulDescriptor_t, cnnlMatMulAlgo_t, const void*,  \
                            cnnlTensorDescriptor_t, const void*, cnnlTensorDescriptor_t,          \
                            const void*, const void*, cnnlTensorDescriptor_t, void*, void*,       \
                            size_t, cnnlTensorDescriptor_t, void*), cnnlMatMul_v2)
// clang-format on

CNNL_CONSTANTS(ANYNPU_SDK_CONSTANT)
ANYNPU_SDK_TABLE(Cnnl, CNNL_FUNCTIONS);

}  // namespace anynpu::cambricon
