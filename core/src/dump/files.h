// One process's folder in a dump.
#pragma once

#include <cstddef>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <span>
#include <string>
#include <vector>

#include "anynpu/staging.h"

namespace anynpu {

using Json = nlohmann::ordered_json;

struct NamedTensor {
  std::string name;
  HostTensor tensor;  // contiguous
};

// Files are private to the user and whole at every moment. A failed write throws
// std::system_error and leaves nothing of itself.
class DumpFiles {
 public:
  // Takes the first free name of `name`, `name.1`, ..., so no earlier dump is overwritten.
  DumpFiles(const std::filesystem::path& parent, const std::string& name, size_t max_bytes);
  DumpFiles(const DumpFiles&) = delete;
  DumpFiles& operator=(const DumpFiles&) = delete;
  ~DumpFiles();

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  // Throws if that many more bytes would pass the cap.
  void check_room(size_t bytes) const;

  void append_line(const Json& record);
  void write_safetensors(const std::string& name, const std::vector<NamedTensor>& tensors);
  // Leaves the empty file `stopped` if it can, which tells a reader that calls are missing.
  void mark_stopped() const;

 private:
  std::filesystem::path folder_;
  size_t room_;
  int lines_ = -1;
  size_t line_bytes_ = 0;
};

}  // namespace anynpu
