// The one exception type of core and of plugins written in C++. Header-only.
#pragma once

#include <format>
#include <stdexcept>
#include <string>
#include <utility>

#include "anynpu/plugin.h"

namespace anynpu {

class __attribute__((visibility("default"))) Error : public std::runtime_error {
 public:
  Error(anynpu_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  [[nodiscard]] anynpu_status status() const { return status_; }

 private:
  anynpu_status status_;
};

template <typename... Args>
[[noreturn]] void fail(anynpu_status status, std::format_string<Args...> text, Args&&... args) {
  throw Error(status, std::format(text, std::forward<Args>(args)...));
}

// The items as "a, b, c".
template <typename Range>
std::string join(const Range& items) {
  std::string text;
  for (const char* separator = ""; const auto& item : items) {
    text += std::format("{}{}", std::exchange(separator, ", "), item);
  }
  return text;
}

}  // namespace anynpu
