#include "pins.h"

#include <fnmatch.h>

#include <algorithm>
#include <fstream>
#include <sstream>

#include "anynpu/error.h"
#include "anynpu/stats.h"

namespace anynpu::conformance {
namespace {

bool matches(const std::string& pattern, const std::string& text) {
  return fnmatch(pattern.c_str(), text.c_str(), FNM_EXTMATCH) == 0;
}

}  // namespace

Pins::Pins(const std::filesystem::path& file, const std::string& variant) : file_(file) {
  std::ifstream lines(file);
  if (!lines) fail(ANYNPU_INVALID_ARGUMENT, "can't read the routes in {}", file_);
  int number = 0;
  for (std::string line; std::getline(lines, line);) {
    Rule rule{.line = ++number};
    std::string variants;
    std::istringstream words(line);
    if (!(words >> rule.route) || rule.route.starts_with('#')) continue;
    if (std::ranges::count(kRouteNames, rule.route) == 0 ||
        !std::getline(words >> variants >> std::ws, rule.cases)) {
      fail(ANYNPU_INVALID_ARGUMENT, "{}:{}: expected one of {}, then variants, then cases", file_,
           number, join(kRouteNames));
    }
    if (matches(variants, variant)) rules_.push_back(std::move(rule));
  }
}

std::string Pins::objection(const std::string& section, const std::string& name,
                            std::string_view route) const {
  const std::string title = section + ": " + name;
  const auto rule =
      std::ranges::find_if(rules_, [&](const Rule& each) { return matches(each.cases, title); });
  if (rule == rules_.end()) {
    if (route == "native") return {};
    return std::format("it is {}; no rule in {} allows that", route, file_);
  }
  // What core has to build in some other way is what the plugin declines.
  if (route == "unsupported" ? rule->route != "native" : route == rule->route) return {};
  return std::format("it is {}; {}:{} expects {}", route, file_, rule->line, rule->route);
}

}  // namespace anynpu::conformance
