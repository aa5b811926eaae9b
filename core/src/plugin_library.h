// Finds a plugin's library and reads its tables, without starting it.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "anynpu/config.h"
#include "anynpu/registry.h"

namespace anynpu {

// By name: the libraries in the plugins folder beside core's own.
std::map<std::string, std::filesystem::path> installed_plugins();

// Throws unless the library is a complete plugin of that name and of our major version.
Plugin open_plugin(const std::string& name, const Setting& library);

}  // namespace anynpu
