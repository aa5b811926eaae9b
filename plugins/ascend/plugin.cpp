// The Ascend plugin: its description, and the tables that only pass calls on.
#include <array>
#include <filesystem>

#include "anynpu/plugin_support.h"
#include "plugins/ascend/kernels/kernels.h"
#include "plugins/ascend/tables.h"

namespace anynpu::ascend {
namespace {

using support::guarded;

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
    .ops = &support::kOpsTable<kKernels>,
    .graph = &kGraphTable,
    .dump = &kDumpTable,
};

}  // namespace

}  // namespace anynpu::ascend

const anynpu_plugin* anynpu_get_plugin() { return &anynpu::ascend::kPlugin; }
