#include "plugin_library.h"

#include <dlfcn.h>

#include <algorithm>
#include <boost/dll/runtime_symbol_info.hpp>
#include <boost/dll/shared_library.hpp>
#include <cstring>

#include "anynpu/error.h"

namespace anynpu {
namespace {

namespace fs = std::filesystem;

constexpr const char* kEntryPoint = "anynpu_get_plugin";

// An older plugin's table is shorter, and a newer one's longer.
template <typename Table>
Table at_our_length(const Table* table) {
  Table result{};
  if (table != nullptr) std::memcpy(&result, table, std::min(table->size, sizeof(Table)));
  return result;
}

template <typename... Slots>
bool all_set(Slots... slots) {
  return ((slots != nullptr) && ...);
}

// The first table that lacks a slot which the host would call.
const char* incomplete_table(const Plugin& plugin) {
  const auto& [name, library, abi, r, comm, ops, graph, dump] = plugin;
  if (!all_set(abi.name, abi.init, abi.last_error, abi.describe)) return "plugin";
  if (!all_set(r.device_count, r.device_info, r.set_device, r.get_device, r.device_synchronize,
               r.device_alloc, r.device_free, r.pinned_alloc, r.pinned_free, r.copy, r.set_bytes,
               r.stream_create, r.stream_destroy, r.stream_query, r.stream_synchronize,
               r.stream_wait_event, r.event_create, r.event_destroy, r.event_record, r.event_query,
               r.event_synchronize, r.event_elapsed_ms)) {
    return "runtime";
  }
  if (abi.comm != nullptr &&
      !all_set(comm.create, comm.create_all, comm.destroy, comm.abort, comm.async_error,
               comm.supports, comm.launch, comm.transfer)) {
    return "comm";
  }
  if (abi.ops != nullptr && !all_set(ops.supports, ops.launch)) return "ops";
  if (abi.graph != nullptr && !all_set(graph.build, graph.run, graph.destroy)) return "graph";
  if (abi.dump != nullptr && !all_set(dump.start, dump.stop)) return "dump";
  return nullptr;
}

}  // namespace

std::map<std::string, fs::path> installed_plugins() {
  constexpr std::string_view kPrefix = "libanynpu_";
  const fs::path folder = fs::absolute(boost::dll::this_line_location()).parent_path() / "plugins";
  std::map<std::string, fs::path> plugins;
  std::error_code no_folder;
  for (const fs::path& file : fs::directory_iterator(folder, no_folder)) {
    const std::string stem = file.stem();
    if (file.extension() == ".so" && stem.starts_with(kPrefix)) {
      plugins.emplace(stem.substr(kPrefix.size()), file);
    }
  }
  return plugins;
}

Plugin open_plugin(const std::string& name, const Setting& library) {
  const std::string subject =
      std::format("{}: plugin '{}': the library {}", library.origin, name, library.value);
  // Never unloaded: SDKs keep threads and exit handlers.
  const auto mode = static_cast<boost::dll::load_mode::type>(RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  boost::dll::shared_library handle;
  try {
    handle.load(library.value, mode);
  } catch (const std::exception& error) {
    fail(ANYNPU_UNAVAILABLE, "{} {}", subject,
         fs::exists(library.value) ? std::format("did not load: {}", error.what())
                                   : "does not exist");
  }
  const anynpu_plugin* abi =
      handle.has(kEntryPoint) ? handle.get<const anynpu_plugin*()>(kEntryPoint)() : nullptr;
  if (abi == nullptr) {
    fail(ANYNPU_UNAVAILABLE, "{} is not an anynpu plugin: expected it to export {}", subject,
         kEntryPoint);
  }
  if (abi->abi_major != ANYNPU_ABI_MAJOR) {
    fail(ANYNPU_UNAVAILABLE, "{} has ABI version {}.{}; expected major version {}", subject,
         abi->abi_major, abi->abi_minor, ANYNPU_ABI_MAJOR);
  }

  Plugin plugin{.name = name, .library = library.value, .abi = at_our_length(abi)};
  plugin.runtime = at_our_length(plugin.abi.runtime);
  plugin.comm = at_our_length(plugin.abi.comm);
  plugin.ops = at_our_length(plugin.abi.ops);
  plugin.graph = at_our_length(plugin.abi.graph);
  plugin.dump = at_our_length(plugin.abi.dump);
  if (const char* table = incomplete_table(plugin)) {
    fail(ANYNPU_UNAVAILABLE, "{} leaves a required slot of its {} table empty", subject, table);
  }
  if (name != plugin.abi.name) {
    fail(ANYNPU_UNAVAILABLE, "{} holds the plugin '{}'; expected '{}'", subject, plugin.abi.name,
         name);
  }
  return plugin;
}

}  // namespace anynpu
