#include "anynpu/stats.h"

#include <mutex>

#include "anynpu/types.h"

namespace anynpu {
namespace {

struct Counters {
  std::mutex mutex;
  std::map<std::string, Counter, std::less<>> by_name;
};

// Never destroyed: other threads may still count during exit.
Counters& counters() {
  static auto* const all = new Counters;
  return *all;
}

template <size_t N>
std::array<Counter*, N> counters_named(const std::array<std::string_view, N>& names) {
  std::array<Counter*, N> result{};
  std::ranges::transform(names, result.begin(), [](auto name) { return &counter(name); });
  return result;
}

}  // namespace

Counter& counter(std::string_view name) {
  const std::scoped_lock lock(counters().mutex);
  return counters().by_name[std::string(name)];
}

Counter& counter(anynpu_op_kind kind) {
  static const auto by_kind = counters_named(kOpNames);
  return *by_kind.at(kind);
}

Counter& counter(anynpu_collective_kind kind) {
  static const auto by_kind = counters_named(kCollectiveNames);
  return *by_kind.at(kind);
}

std::map<std::string, RouteCounts> stats() {
  const std::scoped_lock lock(counters().mutex);
  std::map<std::string, RouteCounts> result;
  for (const auto& [name, entry] : counters().by_name) {
    RouteCounts counts{};
    std::ranges::copy(entry.calls, counts.begin());
    if (counts != RouteCounts{}) result.emplace(name, counts);
  }
  return result;
}

void reset_stats() {
  const std::scoped_lock lock(counters().mutex);
  for (auto& [name, entry] : counters().by_name) {
    for (auto& calls : entry.calls) calls = 0;
  }
}

}  // namespace anynpu
