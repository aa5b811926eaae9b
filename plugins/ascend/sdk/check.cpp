// Compiles only if declarations.h agrees with the SDK's headers. Built with ANYNPU_CHECK_CANN.
#include "anynpu/sdk_check.h"
#include "plugins/ascend/sdk/declarations.h"

// Without an SDK this file is empty, so that linters can read it.
#if __has_include(<acl/acl.h>)
#include <acl/acl.h>
#include <acl/acl_dump.h>
#include <aclnn/acl_meta.h>
#include <aclnnop/aclnn_add.h>
#include <aclnnop/aclnn_addmm.h>
#include <aclnnop/aclnn_all_gather_matmul.h>
#include <aclnnop/aclnn_amax.h>
#include <aclnnop/aclnn_bitwise_and_tensor.h>
#include <aclnnop/aclnn_bitwise_or_tensor.h>
#include <aclnnop/aclnn_bitwise_xor_tensor.h>
#include <aclnnop/aclnn_cast.h>
#include <aclnnop/aclnn_copy.h>
#include <aclnnop/aclnn_div.h>
#include <aclnnop/aclnn_fill_scalar.h>
#include <aclnnop/aclnn_matmul.h>
#include <aclnnop/aclnn_matmul_all_reduce.h>
#include <aclnnop/aclnn_matmul_reduce_scatter.h>
#include <aclnnop/aclnn_maximum.h>
#include <aclnnop/aclnn_minimum.h>
#include <aclnnop/aclnn_mul.h>
#include <aclnnop/aclnn_rms_norm.h>
#include <aclnnop/aclnn_rms_norm_grad.h>
#include <hccl/hccl.h>

#if __has_include(<hccl/hccl_comm.h>)
#include <hccl/hccl_comm.h>
#endif
#if __has_include(<aclnnop/aclnn_quant_matmul_v5.h>)
#include <aclnnop/aclnn_quant_matmul_v5.h>
#endif

namespace ours = anynpu::ascend;

ACL_CONSTANTS(ANYNPU_SDK_CHECK_CONSTANT)
HCCL_CONSTANTS(ANYNPU_SDK_CHECK_CONSTANT)
#define CHECK_FLAG(our_name, name, value) static_assert(ours::our_name == (name), #name);
ACL_MACROS(CHECK_FLAG)

// An SDK that lacks these types lacks the chip that uses them.
#define CHECK_IF_DECLARED(type, name, value)                                  \
  static_assert(                                                              \
      []<typename Enum = type>() {                                            \
        if constexpr (requires { Enum::name; }) return Enum::name == (value); \
        return true;                                                          \
      }(),                                                                    \
      #name " has another value in the SDK");
ACL_MX_CONSTANTS(CHECK_IF_DECLARED)

#define CHECK_FIELD(type, field)                                        \
  static_assert(offsetof(ours::type, field) == offsetof(type, field) && \
                    sizeof(ours::type::field) == sizeof(type::field),   \
                #type "::" #field " lies elsewhere in the SDK");
CHECK_FIELD(aclCANNPackageVersion, version)
CHECK_FIELD(HcclConfigValue, value)
CHECK_FIELD(HcclSendRecvItem, sendRecvType)
CHECK_FIELD(HcclSendRecvItem, buf)
CHECK_FIELD(HcclSendRecvItem, count)
CHECK_FIELD(HcclSendRecvItem, dataType)
CHECK_FIELD(HcclSendRecvItem, remoteRank)

ANYNPU_SDK_CHECK_TABLE(ours::Acl, ACL_FUNCTIONS)
ANYNPU_SDK_CHECK_TABLE(ours::AclDump, DUMP_FUNCTIONS)
ANYNPU_SDK_CHECK_TABLE(ours::Hccl, HCCL_FUNCTIONS)
ANYNPU_SDK_CHECK_TABLE(ours::Nnopbase, NNOPBASE_FUNCTIONS)
ANYNPU_SDK_CHECK_TABLE(ours::Opapi, OPAPI_FUNCTIONS)
#elif defined(ANYNPU_CHECK_CANN)
#error "ANYNPU_CHECK_CANN names no folder with acl/acl.h"
#endif
