// The Ascend plugin: its description, and the tables that only pass calls on.
#include <array>
#include <filesystem>
#include <optional>

#include "anynpu/plugin_support.h"
#include "plugins/ascend/ops/ops.h"
#include "plugins/ascend/tables.h"

namespace anynpu::ascend {
namespace {

using support::guarded;

struct Kernel {
  bool (*supports)(const Op&);
  void (*run)(const Op&, const anynpu_call&);
};

std::optional<Kernel> kernel_for(anynpu_op_kind kind) {
  switch (kind) {
    case ANYNPU_OP_COPY:
      return Kernel{supports_copy, run_copy};
    case ANYNPU_OP_FILL:
      return Kernel{supports_fill, run_fill};
    case ANYNPU_OP_ELTWISE:
      return Kernel{supports_eltwise, run_eltwise};
    case ANYNPU_OP_MATMUL:
      return Kernel{supports_matmul, run_matmul};
    case ANYNPU_OP_MATMUL_ALL_REDUCE:
    case ANYNPU_OP_MATMUL_REDUCE_SCATTER:
    case ANYNPU_OP_ALL_GATHER_MATMUL:
      return Kernel{supports_fused, run_fused};
    case ANYNPU_OP_MX_QUANTIZE:
      return Kernel{supports_mx_quantize, run_mx_quantize};
    case ANYNPU_OP_MX_MATMUL:
      return Kernel{supports_mx_matmul, run_mx_matmul};
    default:
      return std::nullopt;
  }
}

bool supports_op(const Op* op) {
  const auto kernel = kernel_for(op->kind);
  return kernel && kernel->supports(*op);
}

void launch_op(const Op* op, const anynpu_call* call) {
  if (!supports_op(op)) {
    fail(ANYNPU_UNSUPPORTED, "{} has no {} for an output of {}", cann().soc, name_of(op->kind),
         describe(op->outputs[0]));
  }
  kernel_for(op->kind)->run(*op, *call);
}

void start_dump(const char* directory) {
  // The SDK would resolve a relative path against the program's folder.
  const std::filesystem::path folder = std::filesystem::absolute(directory);
  call_acl(cann().dump.aclopStartDumpArgs, kDumpArguments, folder.c_str());
}

void stop_dump() { call_acl(cann().dump.aclopStopDumpArgs, kDumpArguments); }

void init(const anynpu_host* host) {
  support::host = host;
  open_sdk();
}

const char* describe_sdk() {
  static const auto* const text = new std::string(cann().description + describe_graph_engine());
  return text->c_str();
}

constexpr anynpu_dump_table kDumpTable{
    .size = sizeof(anynpu_dump_table),
    .start = guarded<start_dump>,
    .stop = guarded<stop_dump>,
};

constexpr auto kOptions = std::to_array<anynpu_option>({
    {"sdk_path", ANYNPU_OPTION_PATH},
    {"acl_json", ANYNPU_OPTION_PATH},
    {"ge_library", ANYNPU_OPTION_PATH},
    {"deterministic", ANYNPU_OPTION_BOOL},
    {"fused_ops", ANYNPU_OPTION_BOOL},
});

constexpr anynpu_plugin kPlugin{
    .abi_major = ANYNPU_ABI_MAJOR,
    .abi_minor = ANYNPU_ABI_MINOR,
    .size = sizeof(anynpu_plugin),
    .name = "ascend",
    .features = 0,
    .options = kOptions.data(),
    .option_count = kOptions.size(),
    .init = guarded<init>,
    .last_error = support::last_error,
    .describe = describe_sdk,
    .runtime = &kRuntimeTable,
    .comm = &kCommTable,
    .ops = &kOpsTable,
    .graph = &kGraphTable,
    .dump = &kDumpTable,
};

}  // namespace

const anynpu_ops_table kOpsTable{
    .size = sizeof(anynpu_ops_table),
    .supports = support::guarded_query<supports_op>,
    .launch = guarded<launch_op>,
};

}  // namespace anynpu::ascend

const anynpu_plugin* anynpu_get_plugin() { return &anynpu::ascend::kPlugin; }
