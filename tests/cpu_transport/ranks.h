// Runs the transport's ABI table on several ranks.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "anynpu/types.h"
#include "plugins/cpu/comm/table.h"

namespace anynpu::cpu::test {

// Generous, because a loaded machine may stall a test for long.
inline constexpr int64_t kPatienceMs = 200'000;

struct Result {
  anynpu_status status = ANYNPU_OK;
  std::string text;
};
Result result_of(anynpu_status status);
testing::AssertionResult succeeds(const Result& result);
testing::AssertionResult fails(const Result& result, anynpu_status status,
                               const std::vector<std::string>& phrases);

template <typename T>
Span span_of(std::vector<T>& values) {
  return {values.data(), values.size()};
}

// A message in flight.
struct Posted {
  std::atomic<bool> done = false;
  Result result;
  int peer = -1;
};

class Rank {
 public:
  Rank(anynpu_comm* comm, int rank, int size) : comm(comm), rank(rank), size(size) {}
  ~Rank() { destroy(); }
  Rank(const Rank&) = delete;
  Rank& operator=(const Rank&) = delete;
  void destroy();

  [[nodiscard]] Result launch(const Collective& collective) const;
  [[nodiscard]] Result barrier() const { return launch({.kind = ANYNPU_BARRIER}); }
  Result all_reduce(std::vector<int32_t>& values) const;
  [[nodiscard]] Result transfer(const std::vector<Message>& messages) const;

  Posted& post(const Message& message, int (*claim)(void*) = nullptr);
  Posted& isend(int peer, std::vector<int32_t>& values, int tag = 0);
  Posted& irecv(int peer, std::vector<int32_t>& values, int tag = 0);
  Result wait(Posted& posted) const;

  anynpu_comm* comm;
  int rank;
  int size;
  anynpu_call call{.threads = 1, .timeout_ms = kPatienceMs};

 private:
  std::vector<std::unique_ptr<Posted>> posted_;
};

void on_threads(int size, const std::function<void(int)>& body);
// Ranks made by create_all(), with a thread each.
void run_ranks(int size, const std::function<void(Rank&)>& body);

// A rendezvous store in a temporary folder, for threads and processes alike. Rank r has the
// label 10 + r.
class FileStore {
 public:
  explicit FileStore(int size);
  ~FileStore();
  FileStore(const FileStore&) = delete;
  FileStore& operator=(const FileStore&) = delete;

  anynpu_comm_config config(int rank, int64_t timeout_ms = kPatienceMs);
  Rank join(int rank);
  void set(const std::string& key, std::string_view value = "") const;
  std::string get(const std::string& key) const;  // NOLINT(*-nodiscard): also used just to wait

 private:
  std::filesystem::path folder_;
  std::vector<int32_t> labels_;
};

}  // namespace anynpu::cpu::test
