// A plugin for testing core: the cpu plugin behind a narrow, hardware-like face. The build gives
// it its major version.
#include <boost/dll/shared_library.hpp>
#include <cstddef>

#include "anynpu/plugin_support.h"

namespace {

using namespace anynpu;

const anynpu_plugin& cpu() {
  static const auto* const library = new boost::dll::shared_library(CPU_PLUGIN);
  return *library->get<const anynpu_plugin*()>("anynpu_get_plugin")();
}

void init(const anynpu_host* host) {
  support::host = host;
  if (support::bool_option("broken", false)) fail(ANYNPU_UNAVAILABLE, "no card found");
}

const char* describe_options() {
  static std::string text;
  text = std::format("{} {}", support::text_option("folder").value_or("-"),
                     support::integer_option("count", 0));
  return text.c_str();
}

// Strided copies, pairs of float32 with a factor on the second, and plain matrix products.
bool supports(const Op* op) {
  if (op->kind == ANYNPU_OP_COPY) return true;
  const auto is_plain = [](const Tensor& t) {
    return t.dtype == ANYNPU_FLOAT32 && is_contiguous(t);
  };
  if (op->input_count != 2 || !std::ranges::all_of(inputs_of(*op), is_plain) ||
      !is_plain(op->outputs[0]) || (op->scalar_count > 0 && op->scalars[0] != 1)) {
    return false;
  }
  if (op->kind == ANYNPU_OP_MATMUL) return op->inputs[0].dims == 2 && op->inputs[0].shape[1] > 0;
  return op->kind == ANYNPU_OP_ELTWISE && op->reduce != ANYNPU_AVG && op->reduce != ANYNPU_MIN;
}

constexpr auto kOptions = std::to_array<anynpu_option>({{"broken", ANYNPU_OPTION_BOOL},
                                                        {"count", ANYNPU_OPTION_INTEGER},
                                                        {"folder", ANYNPU_OPTION_PATH}});

}  // namespace

const anynpu_plugin* anynpu_get_plugin() {
  static const anynpu_ops_table kOps{.size = sizeof(anynpu_ops_table),
                                     .supports = support::guarded_query<supports>,
                                     .launch = cpu().ops->launch};
  static const anynpu_plugin kPlugin{
      .abi_major = FAKE_MAJOR,
      .abi_minor = 0,
      .size = offsetof(anynpu_plugin, graph),
      .name = "fake",
      .options = kOptions.data(),
      .option_count = kOptions.size(),
      .init = support::guarded<init>,
      .last_error = support::last_error,
      .describe = describe_options,
      .runtime = cpu().runtime,
      .ops = &kOps,
      // Past the end of a 1.0 plugin, so core must not follow it.
      .graph = reinterpret_cast<const anynpu_graph_table*>(8),
  };
  return &kPlugin;
}
