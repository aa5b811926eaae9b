// Reads a config's text, however it was saved.
#pragma once

#include <filesystem>
#include <string>

namespace anynpu {

// UTF-8 whose lines end in LF, with no control character but that and tab.
std::string read_config_text(const std::filesystem::path& file);

}  // namespace anynpu
