// File descriptors, errno and deadlines.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <string_view>
#include <system_error>
#include <utility>

#include "anynpu/error.h"
#include "anynpu/process.h"

namespace anynpu::cpu {

using Clock = RunningClock;

// Returns a system call's result, or throws if it is negative.
template <typename Result>
Result checked(Result result, std::string_view what) {
  if (result >= 0) return result;
  const int code = errno;
  fail(code == ENOMEM ? ANYNPU_OUT_OF_MEMORY : ANYNPU_UNAVAILABLE, "could not {}: {}", what,
       std::generic_category().message(code));
}

class FileDescriptor {
 public:
  explicit FileDescriptor(int fd = -1) : fd_(fd) {}
  FileDescriptor(FileDescriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~FileDescriptor() {
    if (fd_ >= 0) close(fd_);
  }

  [[nodiscard]] int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_;
};

}  // namespace anynpu::cpu
