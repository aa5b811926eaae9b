// Counts calls by the route that they took.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "anynpu/plugin.h"

namespace anynpu {

// From best to worst, so a composition's route is the maximum over its steps.
enum class Route : uint8_t { kNative, kComposed, kHost };
inline constexpr auto kRouteNames = std::to_array<std::string_view>({"native", "composed", "host"});

using RouteCounts = std::array<uint64_t, kRouteNames.size()>;

struct Counter {
  void add(Route route) {
    calls.at(static_cast<size_t>(route)).fetch_add(1, std::memory_order_relaxed);
  }
  // For a call that was counted before its route was known.
  void correct(Route counted, Route taken);

  std::array<std::atomic<uint64_t>, kRouteNames.size()> calls{};
};

// Counters live as long as the process. Looking one up by name takes a lock, so keep it.
Counter& counter(std::string_view name);
Counter& counter(anynpu_op_kind kind);
Counter& counter(anynpu_collective_kind kind);

// Only names that were called.
std::map<std::string, RouteCounts> stats();
void reset_stats();

}  // namespace anynpu
