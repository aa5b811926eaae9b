// A temporary folder, and the errors that tests expect.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

#include "anynpu/error.h"

namespace anynpu::test {

class Scratch {
 public:
  Scratch() {
    std::string pattern = testing::TempDir() + "anynpu-XXXXXX";
    folder_ = mkdtemp(pattern.data());
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() { std::filesystem::remove_all(folder_); }

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }

  [[nodiscard]] std::filesystem::path write(const std::string& text) const {
    std::ofstream(folder_ / "config.yaml", std::ios::binary) << text;
    return folder_ / "config.yaml";
  }

 private:
  std::filesystem::path folder_;
};

template <typename Body>
std::string error_of(const Body& body) {
  try {
    body();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

}  // namespace anynpu::test
