// Reads a YAML file within limits, and reports every fault with its file and line.
#pragma once

#include <yaml-cpp/yaml.h>

#include <filesystem>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "anynpu/config.h"

namespace anynpu {

// A value in the file. An empty value stands for an empty map or list, or an unset scalar.
class YamlEntry {
 public:
  static YamlEntry load(const std::filesystem::path& file);

  [[nodiscard]] const std::string& key() const { return key_; }
  [[nodiscard]] const std::string& origin() const { return origin_; }
  [[nodiscard]] bool empty() const { return node_.IsNull(); }

  // The entries of a map. Keys are unique and, if any are given, among `known`.
  [[nodiscard]] std::vector<YamlEntry> entries(
      std::initializer_list<std::string_view> known = {}) const;
  [[nodiscard]] std::vector<YamlEntry> items() const;
  [[nodiscard]] Setting scalar() const;

  [[noreturn]] void refuse(std::string_view problem) const;

 private:
  YamlEntry(const YAML::Node& node, std::string file, std::string path, std::string key, int line);

  YAML::Node node_;
  std::string file_;
  std::string path_;  // as "plugins.cpu"
  std::string key_;
  std::string origin_;
};

}  // namespace anynpu
