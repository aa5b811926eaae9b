// Drives the ascend plugin through its ABI, on the simulator that ANYNPU_CONFIG names.
#pragma once

#include <array>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "anynpu/registry.h"
#include "anynpu/types.h"
#include "sim_engine/control.h"

namespace anynpu::test {

inline std::string chip() { return sim::text_setting("chip", "A2"); }

// The "name count" lines of the simulator, without the zeros.
inline std::map<std::string, int> counts(const char* lines) {
  std::map<std::string, int> found;
  std::istringstream text(lines);
  for (std::string line; std::getline(text, line);) {
    const size_t space = line.rfind(' ');
    if (const int count = std::stoi(line.substr(space))) found[line.substr(0, space)] = count;
  }
  return found;
}

template <typename Body>
std::optional<Error> failure_of(const Body& body) {
  try {
    body();
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  }
}

// Owns what a test makes. Unlike core's wrappers, it reports failures of the clean-up.
class Rig {
 public:
  Rig() = default;
  Rig(const Rig&) = delete;
  Rig& operator=(const Rig&) = delete;
  ~Rig() { release(); }

  void check(anynpu_status status) const { plugin.check(status); }

  void use(int device) {
    check(runtime.set_device(device));
    device_ = device;
  }

  void* memory(size_t bytes) {
    void* data = nullptr;
    check(runtime.device_alloc(bytes, &data));
    later([=, this] { return runtime.device_free(data, bytes); });
    return data;
  }

  Tensor tensor(anynpu_dtype dtype, std::initializer_list<int64_t> shape) {
    Tensor made = contiguous_tensor(nullptr, dtype, shape);
    made.data = memory(extent_bytes(made));
    return made;
  }

  anynpu_call call(int64_t timeout_ms = 600'000) {
    anynpu_stream* stream = nullptr;
    check(runtime.stream_create(0, &stream));
    streams_.emplace_back(device_, stream);
    later([=, this] { return runtime.stream_destroy(stream); });
    const auto workspace = [](void* user, size_t bytes) {
      auto& rig = *static_cast<Rig*>(user);
      void* data = nullptr;
      if (auto error = failure_of([&] { data = rig.memory(bytes); })) rig.note(*error);
      return data;
    };
    return {.stream = stream,
            .threads = 1,
            .timeout_ms = timeout_ms,
            .user = this,
            .workspace = workspace};
  }

  anynpu_event* event(bool timing = false) {
    anynpu_event* made = nullptr;
    check(runtime.event_create(timing ? 1 : 0, &made));
    later([=, this] { return runtime.event_destroy(made); });
    return made;
  }

  // Rank r is on device r.
  std::vector<anynpu_comm*> comms(int size) {
    std::vector<int32_t> devices(size);
    for (int rank = 0; rank < size; ++rank) devices[rank] = rank;
    std::vector<anynpu_comm*> made(size);
    check(plugin.comm.create_all(size, devices.data(), 600'000, made.data()));
    for (anynpu_comm* comm : made) adopt(comm);
    return made;
  }

  void adopt(anynpu_comm* comm) { comms_.push_back(comm); }
  void destroy(anynpu_comm* comm) {
    std::erase(comms_, comm);
    check(plugin.comm.destroy(comm));
  }

  void later(std::function<anynpu_status()> release) {
    releases_.emplace_back(device_, std::move(release));
  }

  void note(const Error& error) { errors += std::format("{}\n", error.what()); }

  void release() {
    const auto destroy_comms = [&] {
      for (anynpu_comm* comm : std::exchange(comms_, {})) {
        attempt([&] { return plugin.comm.destroy(comm); });
      }
    };
    // After a failure some rank may be missing from a collective.
    if (!errors.empty()) destroy_comms();
    for (const auto& [device, stream] : std::exchange(streams_, {})) {
      insist([&] { return runtime.set_device(device); });
      for (int32_t done = 0; done == 0;
           std::this_thread::sleep_for(std::chrono::microseconds(20))) {
        if (!attempt([&] { return runtime.stream_query(stream, &done); })) destroy_comms();
      }
      insist([&] { return runtime.stream_synchronize(stream); });
    }
    destroy_comms();
    for (; !releases_.empty(); releases_.pop_back()) {
      insist([&] { return runtime.set_device(releases_.back().first); });
      attempt(releases_.back().second);
    }
  }

  const Plugin& plugin = configured_plugin();
  const anynpu_runtime_table& runtime = plugin.runtime;
  std::string errors;

 private:
  bool attempt(const std::function<anynpu_status()>& step) {
    const auto error = failure_of([&] { check(step()); });
    if (error) note(*error);
    return !error;
  }
  void insist(const std::function<anynpu_status()>& step) {
    if (!attempt(step)) attempt(step);
  }

  int device_ = 0;
  std::vector<anynpu_comm*> comms_;
  std::vector<std::pair<int, anynpu_stream*>> streams_;
  std::vector<std::pair<int, std::function<anynpu_status()>>> releases_;
};

// A rendezvous for ranks that are threads.
class Store {
 public:
  anynpu_comm_config config(int rank, int size) {
    static constexpr std::array<int32_t, 4> kLabels{10, 11, 12, 13};
    return {.rank = rank,
            .size = size,
            .labels = kLabels.data(),
            .timeout_ms = 600'000,
            .rendezvous = {.user = this, .set = set, .get = get}};
  }

  // Lets a test pretend that a rank is elsewhere.
  std::function<void(const std::string& key, std::string& value)> edit = [](auto&, auto&) {};

 private:
  static anynpu_status set(void* user, const char* key, const void* value, size_t bytes) {
    auto& store = *static_cast<Store*>(user);
    const std::lock_guard lock(store.mutex_);
    store.edit(key, store.values_[key].assign(static_cast<const char*>(value), bytes));
    store.changed_.notify_all();
    return ANYNPU_OK;
  }

  static anynpu_status get(void* user, const char* key, const void** value, size_t* bytes) {
    auto& store = *static_cast<Store*>(user);
    std::unique_lock lock(store.mutex_);
    store.changed_.wait(lock, [&] { return store.values_.contains(key); });
    *value = store.values_.at(key).data();
    *bytes = store.values_.at(key).size();
    return ANYNPU_OK;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::string, std::string> values_;
};

}  // namespace anynpu::test
