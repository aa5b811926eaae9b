#include "anynpu/registry.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <ranges>
#include <span>

#include "anynpu/dump.h"
#include "anynpu/error.h"
#include "config/values.h"
#include "plugin_library.h"

namespace anynpu {
namespace {

using Options = std::map<std::string, std::string>;

struct Started : anynpu_host {
  Plugin plugin;
  Options values;
};

struct Registry {
  std::recursive_mutex mutex;
  std::optional<Config> config;
  std::map<std::string, std::unique_ptr<Started>> started;
  std::atomic<const Plugin*> configured = nullptr;
};

// Never destroyed: plugins keep pointers into it.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? std::optional<std::string>(value) : std::nullopt;
}

std::map<std::string, Setting> libraries(const Config& config) {
  std::map<std::string, Setting> result;
  for (const auto& [name, file] : installed_plugins()) result[name] = {file, config.plugin.origin};
  for (const auto& [name, settings] : config.plugins) {
    if (settings.library) result[name] = *settings.library;
  }
  return result;
}

Setting library_of(const Setting& name, const Config& config) {
  const auto known = libraries(config);
  const auto found = known.find(name.value);
  if (found == known.end()) {
    fail(ANYNPU_INVALID_ARGUMENT,
         "{}: unknown plugin '{}'; expected one of: {}, or a name that has a 'library' under "
         "'plugins'",
         name.origin, name.value, join(std::views::keys(known)));
  }
  return found->second;
}

Config completed(Config config) {
  if (const auto name = environment("ANYNPU_PLUGIN")) {
    config.plugin = {plugin_name(*name), "ANYNPU_PLUGIN"};
  }
  library_of(config.plugin, config);
  for (const auto& [name, settings] : config.plugins) library_of({name, settings.origin}, config);
  return config;
}

std::string option_value(const anynpu_option& option, const Setting& setting,
                         const Config& config) {
  switch (option.type) {
    case ANYNPU_OPTION_PATH:
      return as_path(setting, option.name, config.file);
    case ANYNPU_OPTION_INTEGER:
      return std::to_string(as_integer(setting, option.name));
    case ANYNPU_OPTION_BOOL:
      return as_bool(setting, option.name) ? "true" : "false";
    default:
      return setting.value;
  }
}

Options options_for(const Plugin& plugin, const Config& config) {
  Options values;
  const auto section = config.plugins.find(plugin.name);
  if (section == config.plugins.end()) return values;
  const std::span known(plugin.abi.options, plugin.abi.option_count);
  const auto name_of = [](const anynpu_option& option) { return std::string_view(option.name); };
  for (const auto& [name, setting] : section->second.options) {
    const auto option = std::ranges::find(known, name, name_of);
    if (option == known.end()) {
      fail(ANYNPU_INVALID_ARGUMENT, "{}: unknown option '{}' for the plugin '{}'; {}",
           setting.origin, name, plugin.name,
           known.empty() ? "it has none"
                         : "expected one of: " + join(known | std::views::transform(name_of)));
    }
    values[name] = option_value(*option, setting, config);
  }
  return values;
}

std::unique_ptr<Started> start(const std::string& name, const Config& config) {
  auto started = std::make_unique<Started>();
  Plugin& plugin = started->plugin;
  plugin = open_plugin(name, library_of({name, "load_plugin"}, config));
  started->values = options_for(plugin, config);
  started->abi_minor = ANYNPU_ABI_MINOR;
  started->option = [](const anynpu_host* host, const char* option) noexcept -> const char* {
    const Options& values = static_cast<const Started*>(host)->values;
    const auto found = values.find(option);
    return found != values.end() ? found->second.c_str() : nullptr;
  };
  started->log = [](const anynpu_host* host, anynpu_log_level level, const char* text) noexcept {
    log(level, std::format("{}: {}", static_cast<const Started*>(host)->plugin.name, text));
  };
  if (const anynpu_status status = plugin.abi.init(started.get()); status != ANYNPU_OK) {
    fail(status, "the plugin '{}' could not start: {}", name, plugin.abi.last_error());
  }
  return started;
}

void refuse_changes_to_started(const Config& config) {
  const auto refuse = [&](const Plugin& plugin) {
    fail(ANYNPU_INVALID_ARGUMENT,
         "{}: too late: the plugin '{}' is already in use with other settings; call configure() "
         "before any other anynpu call",
         config.file.string(), plugin.name);
  };
  const Plugin* chosen = registry().configured;
  if (chosen != nullptr && chosen->name != config.plugin.value) refuse(*chosen);
  const auto known = libraries(config);
  for (const auto& [name, started] : registry().started) {
    if (!known.contains(name)) continue;
    std::error_code missing;
    if (!std::filesystem::equivalent(known.at(name).value, started->plugin.library, missing)) {
      open_plugin(name, known.at(name));  // a bad library is the more useful thing to report
      refuse(started->plugin);
    }
    if (options_for(started->plugin, config) != started->values) refuse(started->plugin);
  }
}

}  // namespace

void Plugin::raise(anynpu_status status) const {
  fail(status, "{} plugin: {}", name, abi.last_error());
}

void configure(const std::filesystem::path& file) {
  Config config = completed(load_config(file));
  {
    const std::scoped_lock lock(registry().mutex);
    refuse_changes_to_started(config);
    registry().config = std::move(config);
  }
  Recording::config_changed();
}

Config active_config() {
  const std::scoped_lock lock(registry().mutex);
  if (!registry().config) {
    const auto file = environment("ANYNPU_CONFIG");
    registry().config = completed(file ? load_config(*file) : Config{});
  }
  return *registry().config;
}

const Plugin& load_plugin(std::string_view name) {
  const std::string key = plugin_name(name);
  const std::scoped_lock lock(registry().mutex);
  auto& started = registry().started;
  if (!started.contains(key)) started.emplace(key, start(key, active_config()));
  return started.at(key)->plugin;
}

const Plugin& configured_plugin() {
  if (const Plugin* plugin = registry().configured) return *plugin;
  const std::scoped_lock lock(registry().mutex);
  registry().configured = &load_plugin(active_config().plugin.value);
  return *registry().configured;
}

const Plugin& host_plugin() {
  static const Plugin& plugin = load_plugin("cpu");
  return plugin;
}

std::vector<std::string> known_plugins() {
  const auto known = libraries(active_config());
  const auto names = std::views::keys(known);
  return {names.begin(), names.end()};
}

}  // namespace anynpu
