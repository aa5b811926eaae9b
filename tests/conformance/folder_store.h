// A rendezvous between the processes of one run: a file for each key.
#pragma once

#include <filesystem>
#include <fstream>
#include <sstream>
#include <thread>

#include "anynpu/group.h"

namespace anynpu::conformance {

class FolderStore final : public Store {
 public:
  explicit FolderStore(std::filesystem::path folder) : folder_(std::move(folder)) {
    std::filesystem::create_directories(folder_);
  }

  void set(const std::string& key, std::string_view value) override {
    const auto draft = path_of(key).concat(".draft");
    std::ofstream(draft, std::ios::binary) << value;
    std::filesystem::rename(draft, path_of(key));
  }

  std::string get(const std::string& key, Milliseconds timeout) override {
    const auto deadline = std::chrono::steady_clock::now() + timeout;
    while (!std::filesystem::exists(path_of(key))) {
      if (std::chrono::steady_clock::now() > deadline)
        fail(ANYNPU_TIMEOUT, "no rank set '{}'", key);
      std::this_thread::sleep_for(Milliseconds(5));
    }
    std::ostringstream value;
    value << std::ifstream(path_of(key), std::ios::binary).rdbuf();
    return value.str();
  }

 private:
  [[nodiscard]] std::filesystem::path path_of(const std::string& key) const {
    return folder_ / std::to_string(std::hash<std::string>()(key));
  }

  std::filesystem::path folder_;
};

}  // namespace anynpu::conformance
