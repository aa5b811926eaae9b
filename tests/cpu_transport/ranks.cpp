#include "tests/cpu_transport/ranks.h"

#include <algorithm>
#include <fstream>
#include <numeric>
#include <thread>

#include "anynpu/plugin_support.h"

namespace anynpu::cpu::test {

Result result_of(anynpu_status status) {
  return {status, status == ANYNPU_OK ? "" : support::last_error()};
}

testing::AssertionResult succeeds(const Result& result) { return fails(result, ANYNPU_OK, {}); }

testing::AssertionResult fails(const Result& result, anynpu_status status,
                               const std::vector<std::string>& phrases) {
  const auto said = [&](const std::string& phrase) {
    return result.text.find(phrase) != std::string::npos;
  };
  return testing::AssertionResult(result.status == status && std::ranges::all_of(phrases, said))
         << "status " << result.status << ": " << result.text;
}

void Rank::destroy() {
  if (comm != nullptr) comm_table().destroy(std::exchange(comm, nullptr));
}

Result Rank::launch(const Collective& collective) const {
  return result_of(comm_table().launch(comm, &collective, &call));
}

Result Rank::all_reduce(std::vector<int32_t>& values) const {
  const Span span = span_of(values);
  return launch({.kind = ANYNPU_ALL_REDUCE, .dtype = ANYNPU_INT32, .send = &span, .recv = &span});
}

Result Rank::transfer(const std::vector<Message>& messages) const {
  return result_of(comm_table().transfer(comm, messages.data(), messages.size(), &call));
}

Posted& Rank::post(const Message& message, int (*claim)(void*)) {
  Posted& posted = *posted_.emplace_back(std::make_unique<Posted>());
  const auto done = [](void* user, anynpu_status status, const char* error, int32_t peer) {
    auto& self = *static_cast<Posted*>(user);
    self.result = {status, error != nullptr ? error : ""};
    self.peer = peer;
    EXPECT_FALSE(self.done.exchange(true));
  };
  const anynpu_completion completion{.user = &posted, .done = done, .claim = claim};
  const anynpu_status status = comm_table().post(comm, &message, &completion, call.timeout_ms);
  if (status != ANYNPU_OK) done(&posted, status, support::last_error(), -1);
  return posted;
}

Posted& Rank::isend(int peer, std::vector<int32_t>& values, int tag) {
  return post({1, peer, tag, ANYNPU_INT32, span_of(values)});
}

Posted& Rank::irecv(int peer, std::vector<int32_t>& values, int tag) {
  return post({0, peer, tag, ANYNPU_INT32, span_of(values)});
}

Result Rank::wait(Posted& posted) const {
  const auto finished = [](void* user) -> int { return static_cast<Posted*>(user)->done; };
  while (!posted.done) EXPECT_EQ(comm_table().progress(comm, finished, &posted, 1000), ANYNPU_OK);
  return posted.result;
}

void on_threads(int size, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads(size);
  for (int rank = 0; rank < size; ++rank) threads[rank] = std::jthread(body, rank);
}

void run_ranks(int size, const std::function<void(Rank&)>& body) {
  std::vector<anynpu_comm*> comms(size);
  const std::vector<int32_t> devices(size);
  ASSERT_EQ(comm_table().create_all(size, devices.data(), kPatienceMs, comms.data()), ANYNPU_OK);
  on_threads(size, [&](int index) {
    Rank rank(comms[index], index, size);
    body(rank);
  });
}

FileStore::FileStore(int size) : labels_(size) {
  std::string pattern = std::filesystem::temp_directory_path() / "anynpu-test-XXXXXX";
  folder_ = mkdtemp(pattern.data());
  std::filesystem::permissions(folder_, std::filesystem::perms::all);
  std::iota(labels_.begin(), labels_.end(), 10);
}

FileStore::~FileStore() { std::filesystem::remove_all(folder_); }

void FileStore::set(const std::string& key, std::string_view value) const {
  const auto path = folder_ / std::to_string(std::hash<std::string>()(key));
  std::ofstream(path.string() + ".new") << value;
  std::filesystem::rename(path.string() + ".new", path);
}

std::string FileStore::get(const std::string& key) const {
  const auto path = folder_ / std::to_string(std::hash<std::string>()(key));
  for (int64_t waited = 0; waited < kPatienceMs && !std::filesystem::exists(path); ++waited) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  std::string value;
  std::getline(std::ifstream(path), value, '\0');
  return value;
}

anynpu_comm_config FileStore::config(int rank, int64_t timeout_ms) {
  const auto set = [](void* user, const char* key, const void* value, size_t bytes) {
    static_cast<FileStore*>(user)->set(key, {static_cast<const char*>(value), bytes});
    return ANYNPU_OK;
  };
  const auto get = [](void* user, const char* key, const void** value, size_t* bytes) {
    thread_local std::string found;
    found = static_cast<FileStore*>(user)->get(key);
    *value = found.data();
    *bytes = found.size();
    return ANYNPU_OK;
  };
  return {rank, static_cast<int32_t>(labels_.size()), labels_.data(), timeout_ms, {this, set, get}};
}

Rank FileStore::join(int rank) {
  const anynpu_comm_config settings = config(rank);
  anynpu_comm* comm = nullptr;
  EXPECT_TRUE(succeeds(result_of(comm_table().create(&settings, &comm))));
  return {comm, rank, settings.size};
}

}  // namespace anynpu::cpu::test
