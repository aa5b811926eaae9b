// The cpu plugin's tables.
#include <hwy/targets.h>

#include <array>

#include "anynpu/kernel_table.h"
#include "plugins/cpu/comm/table.h"
#include "plugins/cpu/elementwise/elementwise.h"
#include "plugins/cpu/fused/fused.h"
#include "plugins/cpu/gemm/gemm.h"
#include "plugins/cpu/mx/mx.h"
#include "plugins/cpu/runtime.h"

namespace anynpu::cpu {
namespace {

constexpr auto kKernels = std::to_array<support::Kernel>({
    {ANYNPU_OP_COPY, elementwise, supports_elementwise},
    {ANYNPU_OP_FILL, elementwise},
    {ANYNPU_OP_ELTWISE, elementwise, supports_elementwise, is_slow_eltwise},
    {ANYNPU_OP_MATMUL, matmul},
    {ANYNPU_OP_MATMUL_ALL_REDUCE, matmul_reduce},
    {ANYNPU_OP_MATMUL_REDUCE_SCATTER, matmul_reduce},
    {ANYNPU_OP_ALL_GATHER_MATMUL, all_gather_matmul},
    {ANYNPU_OP_MX_QUANTIZE, mx, supports_mx},
    {ANYNPU_OP_MX_DEQUANTIZE, mx, supports_mx},
    {ANYNPU_OP_MX_MATMUL, mx, supports_mx},
});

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
      .ops = &support::kOpsTable<cpu::kKernels>,
  };
  return &kPlugin;
}
