// The cpu plugin's tables.
#include <hwy/targets.h>

#include <array>

#include "anynpu/plugin_support.h"
#include "plugins/cpu/comm/table.h"
#include "plugins/cpu/elementwise/elementwise.h"
#include "plugins/cpu/fused/fused.h"
#include "plugins/cpu/gemm/gemm.h"
#include "plugins/cpu/mx/mx.h"
#include "plugins/cpu/runtime.h"

namespace anynpu::cpu {
namespace {

struct Kernel {
  void (*launch)(const Op& op, const anynpu_call& call) = nullptr;
  bool (*supports)(const Op& op) = nullptr;  // null: every checked op of the kind
};

Kernel kernel_for(anynpu_op_kind kind) {
  switch (kind) {
    case ANYNPU_OP_COPY:
    case ANYNPU_OP_FILL:
    case ANYNPU_OP_ELTWISE:
      return {elementwise, supports_elementwise};
    case ANYNPU_OP_MX_QUANTIZE:
    case ANYNPU_OP_MX_DEQUANTIZE:
    case ANYNPU_OP_MX_MATMUL:
      return {mx, supports_mx};
    case ANYNPU_OP_MATMUL:
      return {matmul};
    case ANYNPU_OP_MATMUL_ALL_REDUCE:
    case ANYNPU_OP_MATMUL_REDUCE_SCATTER:
      return {matmul_reduce};
    case ANYNPU_OP_ALL_GATHER_MATMUL:
      return {all_gather_matmul};
    default:
      return {};
  }
}

bool supports(const Op* op) {
  const Kernel kernel = kernel_for(op->kind);
  return kernel.launch != nullptr && (kernel.supports == nullptr || kernel.supports(*op));
}

void launch(const Op* op, const anynpu_call* call) {
  const Kernel kernel = kernel_for(op->kind);
  if (kernel.launch == nullptr) fail(ANYNPU_UNSUPPORTED, "unknown op {}", int{op->kind});
  kernel.launch(*op, *call);
}

void init(const anynpu_host* host) {
  support::host = host;
  // Highway gives better targets lower bits.
  if (HWY_ARCH_X86 && !support::bool_option("avx512", true)) hwy::DisableTargets(HWY_AVX2 - 1);
  start_runtime();
}

const char* describe() {
  const int64_t targets = hwy::SupportedTargets();
  static const std::string text = std::format("SIMD: {}\n", hwy::TargetName(targets & -targets));
  return text.c_str();
}

constexpr auto kOptions = std::to_array<anynpu_option>({
    {"avx512", ANYNPU_OPTION_BOOL},
    {"devices", ANYNPU_OPTION_INTEGER},
    {"host_id", ANYNPU_OPTION_TEXT},
    {"onednn", ANYNPU_OPTION_BOOL},
});

constexpr anynpu_ops_table kOps{
    .size = sizeof(anynpu_ops_table),
    .supports = support::guarded_query<supports>,
    .launch = support::guarded<launch>,
};

}  // namespace
}  // namespace anynpu::cpu

const anynpu_plugin* anynpu_get_plugin() {
  using namespace anynpu;
  static const anynpu_plugin kPlugin{
      .abi_major = ANYNPU_ABI_MAJOR,
      .abi_minor = ANYNPU_ABI_MINOR,
      .size = sizeof(anynpu_plugin),
      .name = "cpu",
      .features = ANYNPU_HOST_MEMORY | ANYNPU_ANY_LAYOUT,
      .options = cpu::kOptions.data(),
      .option_count = cpu::kOptions.size(),
      .init = support::guarded<cpu::init>,
      .last_error = support::last_error,
      .describe = cpu::describe,
      .runtime = &cpu::runtime_table(),
      .comm = &cpu::comm_table(),
      .ops = &cpu::kOps,
  };
  return &kPlugin;
}
