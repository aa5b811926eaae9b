// The routes that a plugin's cases are expected to take. docs/writing-a-plugin.md has the format.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace anynpu::conformance {

class Pins {
 public:
  // Keeps the file's rules for that variant of the device and its SDK.
  Pins(const std::filesystem::path& file, const std::string& variant);

  // Whether the case may take the route, which is "unsupported" if the plugin declined it. Returns
  // what is wrong, or nothing.
  [[nodiscard]] std::string objection(const std::string& section, const std::string& name,
                                      std::string_view route) const;

 private:
  struct Rule {
    std::string route;
    std::string cases;
    int line;
  };

  std::string file_;
  std::vector<Rule> rules_;
};

}  // namespace anynpu::conformance
