// The YAML config.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace anynpu {

// A value and where it was set, as "file:line", for messages.
struct Setting {
  std::string value;
  std::string origin;
};

struct PluginConfig {
  std::string origin;
  std::optional<Setting> library;  // an absolute path
  std::map<std::string, Setting> options;
};

struct DumpConfig {
  std::filesystem::path dir;
  std::vector<std::string> ops;  // empty: all
  bool tensors = false;
  int64_t max_mib = 1024;  // per process

  // What is wrong with `ops` or `max_mib`, if anything.
  [[nodiscard]] std::optional<std::string> problem() const;
};

struct Config {
  std::filesystem::path file;  // empty for the built-in default
  Setting plugin{.value = "cpu", .origin = "the default config"};
  std::map<std::string, PluginConfig> plugins;  // by lower-case name
  std::optional<DumpConfig> dump;
};

Config load_config(const std::filesystem::path& file);

// Chooses the process's config. Refused once a plugin that the change would affect has started.
void configure(const std::filesystem::path& file);

// The config from configure(), else ANYNPU_CONFIG, else the default; with ANYNPU_PLUGIN applied.
Config active_config();

}  // namespace anynpu
