// Cambricon MLU cards, through Neuware.
#include <array>

#include "plugins/cambricon/kernels/kernels.h"
#include "plugins/cambricon/tables.h"

namespace anynpu::cambricon {
namespace {

constexpr std::array kOptions{anynpu_option{.name = "sdk_path", .type = ANYNPU_OPTION_PATH}};

void init(const anynpu_host* host) {
  support::host = host;
  load_neuware();
}

const char* describe() { return neuware().description.c_str(); }

const anynpu_plugin kPlugin{.abi_major = ANYNPU_ABI_MAJOR,
                            .abi_minor = ANYNPU_ABI_MINOR,
                            .size = sizeof(anynpu_plugin),
                            .name = "cambricon",
                            .options = kOptions.data(),
                            .option_count = kOptions.size(),
                            .init = support::guarded<init>,
                            .last_error = support::last_error,
                            .describe = describe,
                            .runtime = &kRuntimeTable,
                            .comm = &kCommTable,
                            .ops = &support::kOpsTable<kKernels>};

}  // namespace
}  // namespace anynpu::cambricon

const anynpu_plugin* anynpu_get_plugin() { return &anynpu::cambricon::kPlugin; }
