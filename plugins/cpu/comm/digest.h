#pragma once

#include <cstdint>
#include <string_view>

namespace anynpu::cpu {

// A 64-bit hash of a few integers, mixed well enough that sums of hashes do not collide either.
template <typename... Values>
constexpr uint64_t digest_of(Values... values) {
  uint64_t hash = 0;
  for (const uint64_t value : {static_cast<uint64_t>(values)...}) {
    hash += value + 0x9E3779B97F4A7C15;  // SplitMix64's constants
    hash = (hash ^ (hash >> 30)) * 0xBF58476D1CE4E5B9;
    hash = (hash ^ (hash >> 27)) * 0x94D049BB133111EB;
    hash ^= hash >> 31;
  }
  return hash;
}

constexpr uint64_t digest_of_text(std::string_view text) {
  uint64_t hash = digest_of(text.size());
  for (const char letter : text) hash = digest_of(hash, static_cast<unsigned char>(letter));
  return hash;
}

}  // namespace anynpu::cpu
