// What the ranks of a new communicator do before their SDK has joined them. Header-only.
#pragma once

#include <algorithm>
#include <future>
#include <map>
#include <mutex>
#include <random>
#include <span>
#include <string>
#include <thread>
#include <type_traits>
#include <vector>

#include "anynpu/plugin_support.h"
#include "anynpu/process.h"

#pragma GCC visibility push(hidden)
namespace anynpu::sdk {

template <typename Value>
std::string to_bytes(const Value& value) {
  static_assert(std::is_trivially_copyable_v<Value>);
  return {reinterpret_cast<const char*>(&value), sizeof(Value)};
}

template <typename Value>
Value from_bytes(std::string_view bytes) {
  if (bytes.size() != sizeof(Value)) {
    fail(ANYNPU_MISMATCH, "the ranks run different versions of the plugin");
  }
  Value value;
  bytes.copy(reinterpret_cast<char*>(&value), sizeof(Value));
  return value;
}

// Rank 0 makes one answer of all ranks' offers, so that the store's load grows linearly. If it
// fails, all ranks do. All have arrived on return, so an SDK's own, shorter timeout does not bite.
template <typename Decide>
std::string agree(const anynpu_comm_config& config, std::string_view topic, std::string_view offer,
                  const Decide& decide) {
  const auto key = [&](auto part) { return std::format("{}/{}", topic, part); };
  support::publish(config.rendezvous, key(config.rank), offer);
  if (config.rank == 0) {
    std::string answer;
    const anynpu_status status = support::catch_errors([&] {
      std::vector<std::string> offers;
      offers.reserve(config.size);
      for (int32_t rank = 0; rank < config.size; ++rank) {
        offers.push_back(support::look_up(config.rendezvous, key(rank)));
      }
      answer = decide(offers);
    });
    if (status != ANYNPU_OK) answer = support::last_error();
    support::publish(config.rendezvous, key("answer"), static_cast<char>(status) + answer);
  }
  const std::string answer = support::look_up(config.rendezvous, key("answer"));
  const auto status = static_cast<anynpu_status>(answer.at(0));
  if (status != ANYNPU_OK) fail(status, "on rank {}: {}", config.labels[0], answer.substr(1));
  return answer.substr(1);
}

// A `partition` slot: ranks with an equal `kind` form an island.
inline void partition_by(const anynpu_comm_config& config, std::string_view kind, int32_t* island) {
  const std::string islands = agree(config, "islands", kind, [](const auto& kinds) {
    std::map<std::string_view, int32_t> lowest;
    std::string answer;
    for (int32_t rank = 0; const std::string& theirs : kinds) {
      answer += to_bytes(lowest.try_emplace(theirs, rank++).first->second);
    }
    return answer;
  });
  for (int32_t rank = 0; rank < config.size; ++rank) {
    island[rank] = from_bytes<int32_t>(islands.substr(rank * sizeof(int32_t), sizeof(int32_t)));
  }
}

// Locks each rank's own mutex, for an SDK that sets up one communicator at a time. Ranks that held
// theirs while they waited for another's could wait in a circle, so all get it or all try again.
inline std::unique_lock<std::timed_mutex> lock_on_all_ranks(const anynpu_comm_config& config,
                                                            std::timed_mutex& mutex) {
  constexpr unsigned kLongestTryMs = 50;
  const auto all_have_it = [](const auto& offers) {
    return std::ranges::count(offers, "no") == 0 ? "yes" : "no";
  };
  std::random_device random;
  for (int round = 0;; ++round) {
    // The system clock, because ThreadSanitizer does not see a lock taken by the steady one.
    const std::chrono::milliseconds patience(random() % kLongestTryMs);
    std::unique_lock lock(mutex, std::chrono::system_clock::now() + patience);
    const std::string topic = std::format("lock{}", round);
    if (agree(config, topic, lock ? "yes" : "no", all_have_it) == "yes") return lock;
  }
}

// For an SDK's call that waits for all ranks. It runs on a thread of its own, which is left behind
// at the deadline; `join` must own what it uses, and its result must release itself.
template <typename Join>
auto join_before_deadline(std::string_view name, int64_t timeout_ms, Join join) {
  std::packaged_task<std::invoke_result_t<Join&>()> task(std::move(join));
  auto result = task.get_future();
  std::thread(std::move(task)).detach();
  const auto deadline = deadline_after(timeout_ms);
  while (result.wait_for(kPollInterval) == std::future_status::timeout) {
    if (RunningClock::now() < deadline) continue;
    fail(ANYNPU_TIMEOUT, "{} timed out after {} ms: not all ranks joined", name, timeout_ms);
  }
  return result.get();
}

}  // namespace anynpu::sdk
#pragma GCC visibility pop
