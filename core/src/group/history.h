// A rank's last few calls, which a timeout's text lists.
#pragma once

#include <array>
#include <mutex>
#include <string>

#include "anynpu/signature.h"

namespace anynpu::group {

// Thread-safe.
class History {
 public:
  void add(const Signature& signature) {
    const std::lock_guard lock(mutex_);
    ring_[count_++ % ring_.size()] = signature;
  }

  [[nodiscard]] std::string text(const Place& place) const {
    const std::lock_guard lock(mutex_);
    std::string text =
        std::format("The last operations of rank {} in this group:", place.labels[place.rank]);
    for (uint64_t i = count_ - std::min<uint64_t>(count_, ring_.size()); i < count_; ++i) {
      text += std::format("\n  #{} {}", i + 1, describe(ring_[i % ring_.size()], place));
    }
    return text;
  }

 private:
  mutable std::mutex mutex_;
  std::array<Signature, 8> ring_;
  uint64_t count_ = 0;
};

}  // namespace anynpu::group
