// Finds, checks and starts plugins. A started plugin lives as long as the process.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "anynpu/config.h"
#include "anynpu/plugin.h"

namespace anynpu {

// A plugin's tables at this build's length: what the plugin lacks is null.
struct Plugin {
  std::string name;
  std::filesystem::path library;
  anynpu_plugin abi{};
  anynpu_runtime_table runtime{};
  anynpu_comm_table comm{};
  anynpu_ops_table ops{};
  anynpu_graph_table graph{};
  anynpu_dump_table dump{};

  [[nodiscard]] bool has(anynpu_feature feature) const { return (abi.features & feature) != 0; }

  // Throws the failure that a table call has just returned on this thread.
  void check(anynpu_status status) const {
    if (status != ANYNPU_OK) raise(status);
  }
  [[noreturn]] void raise(anynpu_status status) const;
};

// The plugin of that name, with the active config's settings for it.
const Plugin& load_plugin(std::string_view name);

// The plugin that the config chooses; it serves device tensors.
const Plugin& configured_plugin();

// The plugin that serves host memory in every job.
const Plugin& host_plugin();

// The installed plugins and those that the config gives a library, sorted.
std::vector<std::string> known_plugins();

// Warnings from core and plugins go to the sink, by default stderr. Debug messages go there too
// when ANYNPU_DEBUG is set.
using LogSink = std::function<void(anynpu_log_level, std::string_view)>;
void set_log_sink(LogSink sink);
void log(anynpu_log_level level, std::string_view message);

}  // namespace anynpu
