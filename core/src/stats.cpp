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

void Counter::correct(Route counted, Route taken) {
  if (counted == taken) return;
  // This may come before the count that it corrects; the unsigned sum is right either way.
  calls.at(static_cast<size_t>(counted)).fetch_sub(1, std::memory_order_relaxed);
  add(taken);
}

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
    // A correction of a count that was reset, or is yet to come, leaves it below zero.
    std::ranges::transform(entry.calls, counts.begin(), [](const std::atomic<uint64_t>& calls) {
      return std::max<int64_t>(static_cast<int64_t>(calls.load()), 0);
    });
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
