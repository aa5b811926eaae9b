#include "config/values.h"

#include <yaml-cpp/yaml.h>

#include <boost/algorithm/string/case_conv.hpp>
#include <boost/algorithm/string/trim.hpp>
#include <charconv>
#include <cstdlib>

#include "anynpu/error.h"

namespace anynpu {
namespace {

[[noreturn]] void refuse(const Setting& setting, std::string_view name, std::string_view expected) {
  fail(ANYNPU_INVALID_ARGUMENT, "{}: {}: expected {}, got '{}'", setting.origin, name, expected,
       setting.value);
}

}  // namespace

std::string plugin_name(std::string_view text) {
  const std::locale& ascii = std::locale::classic();
  return boost::to_lower_copy(boost::trim_copy(std::string(text), ascii), ascii);
}

bool as_bool(const Setting& setting, std::string_view name) {
  bool value = false;
  if (!YAML::convert<bool>::decode(YAML::Node(setting.value), value)) {
    refuse(setting, name, "true or false");
  }
  return value;
}

int64_t as_integer(const Setting& setting, std::string_view name) {
  int64_t value = 0;
  const char* end = setting.value.data() + setting.value.size();
  const auto parsed = std::from_chars(setting.value.data(), end, value);
  if (parsed.ec != std::errc() || parsed.ptr != end) refuse(setting, name, "a decimal integer");
  return value;
}

std::filesystem::path as_path(const Setting& setting, std::string_view name,
                              const std::filesystem::path& file) {
  if (setting.value.empty()) refuse(setting, name, "a path");
  if (setting.value.starts_with("~/")) {
    const char* home = std::getenv("HOME");
    if (home == nullptr) refuse(setting, name, "a path without ~, since HOME is not set");
    return std::filesystem::path(home) / setting.value.substr(2);
  }
  return file.parent_path() / setting.value.substr(setting.value.starts_with("./") ? 2 : 0);
}

}  // namespace anynpu
