// Reads a setting's text as a typed value. `name` is the key, for messages.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "anynpu/config.h"

namespace anynpu {

// Plugin names ignore letter case.
std::string plugin_name(std::string_view text);

bool as_bool(const Setting& setting, std::string_view name);
int64_t as_integer(const Setting& setting, std::string_view name);
// Absolute: a relative path starts at the folder of `file`.
std::filesystem::path as_path(const Setting& setting, std::string_view name,
                              const std::filesystem::path& file);

}  // namespace anynpu
