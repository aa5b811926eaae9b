#include "anynpu/config.h"

#include "anynpu/types.h"
#include "config/values.h"
#include "config/yaml_file.h"

namespace anynpu {
namespace {

PluginConfig read_plugin(const YamlEntry& section, const std::filesystem::path& file) {
  PluginConfig plugin{.origin = section.origin()};
  for (const YamlEntry& entry : section.entries({"library", "options"})) {
    if (entry.empty()) continue;
    if (entry.key() == "library") {
      plugin.library = {as_path(entry.scalar(), entry.key(), file), entry.origin()};
      continue;
    }
    for (const YamlEntry& option : entry.entries()) {
      // Options are checked when their plugin starts, and without this key it never would.
      if (option.key() == "plugin") option.refuse("expected this key with no indentation");
      if (!option.empty()) plugin.options[option.key()] = option.scalar();
    }
  }
  return plugin;
}

std::optional<DumpConfig> read_dump(const YamlEntry& section, const std::filesystem::path& file) {
  std::optional<DumpConfig> dump;
  for (const YamlEntry& entry : section.entries({"dir", "ops", "tensors", "max_mib"})) {
    if (entry.empty()) continue;
    if (!dump) dump.emplace();
    if (entry.key() == "dir") {
      dump->dir = as_path(entry.scalar(), "dump.dir", file);
    } else if (entry.key() == "tensors") {
      dump->tensors = as_bool(entry.scalar(), "dump.tensors");
    } else if (entry.key() == "max_mib") {
      dump->max_mib = as_integer(entry.scalar(), "dump.max_mib");
    } else {
      for (const YamlEntry& item : entry.items()) dump->ops.push_back(item.scalar().value);
    }
    if (const auto problem = dump->problem()) entry.refuse(*problem);
  }
  if (dump && dump->dir.empty()) section.refuse("expected a 'dir' to write to");
  return dump;
}

}  // namespace

std::optional<std::string> DumpConfig::problem() const {
  constexpr int64_t kLargestCap = int64_t{1} << 40;
  if (max_mib < 1 || max_mib > kLargestCap) {
    return std::format("max_mib is {}; expected 1 to {}", max_mib, kLargestCap);
  }
  for (const std::string& op : ops) {
    if (std::ranges::count(kOpNames, op) + std::ranges::count(kCollectiveNames, op) == 0) {
      return std::format("unknown op '{}'; expected one of: {}, {}", op, join(kOpNames),
                         join(kCollectiveNames));
    }
  }
  return std::nullopt;
}

Config load_config(const std::filesystem::path& file) {
  if (file.empty()) fail(ANYNPU_INVALID_ARGUMENT, "the config path is empty; expected a YAML file");
  Config config{.file = std::filesystem::absolute(file)};
  const YamlEntry root = YamlEntry::load(config.file);
  for (const YamlEntry& entry : root.entries({"plugin", "plugins", "dump"})) {
    if (entry.empty()) continue;
    if (entry.key() == "plugin") {
      config.plugin = {plugin_name(entry.scalar().value), entry.origin()};
    } else if (entry.key() == "dump") {
      config.dump = read_dump(entry, config.file);
    } else {
      for (const YamlEntry& section : entry.entries()) {
        const auto [place, added] =
            config.plugins.emplace(plugin_name(section.key()), read_plugin(section, config.file));
        if (!added) {
          section.refuse(std::format("repeated key '{}', first set at {}", place->first,
                                     place->second.origin));
        }
      }
    }
  }
  return config;
}

}  // namespace anynpu
