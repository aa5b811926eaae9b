// Failures, settings, error injection and resource counts of the simulated SDKs.
//
// A setting comes from anynpu_sim_set("name", ...), else from the variable ANYNPU_SIM_<NAME>:
//   devices           how many there are (8)
//   memory_mib        memory of each (4096)
//   chip              its name; each simulator has its own list and default
//   lag_ms            how long queued work is held back while nobody waits for it (10)
//   compute_gflops    speed of a matmul (0: as fast as the host)
//   link_gbps         speed of a rank's link in GB/s (0: as fast as the host)
//   link_us           latency of each collective or group of messages (0)
//   comm_timeout_ms   longest wait for a peer (300000)
//   silent_peer_loss  1: a lost peer goes unnoticed until the timeout or an abort (0)
//   queue_depth       tasks that a stream holds; queueing one more blocks the host (4096)
//   enqueue_blocks    "first": the first collective of a kind, or message to a peer, blocks the
//   host
//                     until the peers make theirs; "always": every one does (never)
//   destroy_blocks    1: destroying an HCCL communicator whose work was aborted never returns (0)
//   drop_nan          1: minimum and maximum ignore NaN where the vendor promises nothing (0)
//   on_violation      "abort" or "count" (abort)
// ANYNPU_SIM_INJECT holds "call:code[:skip[:times]]" items, apart by commas.
#pragma once

#include <cstdint>
#include <format>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

// For tests, through ctypes. Returned text lives until the thread's next such call.
extern "C" {
void anynpu_sim_set(const char* name, const char* value);  // null restores the default
// After `skip` more calls, the next `times` (-1: all) do nothing and return `code`.
void anynpu_sim_inject(const char* call, int code, int skip, int times);
const char* anynpu_sim_calls();       // "name count" lines: every SDK call so far
const char* anynpu_sim_live();        // "kind count" lines: resources not yet released
const char* anynpu_sim_violations();  // a line each, with on_violation=count; clears them
}

namespace sim {

// Each simulator maps these to its vendor's codes.
enum class Fault {
  kInvalidArgument,
  kNullPointer,
  kBadHandle,
  kNoCurrentDevice,
  kNoSuchDevice,
  kWrongDevice,
  kWrongDirection,
  kOutOfMemory,
  kUnsupported,
  kTimeout,
  kMismatch,
  kPeerLost,
  kAborted,
  kExecution,
};

class Failure : public std::runtime_error {
 public:
  Failure(Fault fault, const std::string& text) : std::runtime_error(text), fault_(fault) {}
  [[nodiscard]] Fault fault() const { return fault_; }

 private:
  Fault fault_;
};

template <typename... Args>
[[noreturn]] void refuse(Fault fault, std::format_string<Args...> text, Args&&... args) {
  throw Failure(fault, std::format(text, std::forward<Args>(args)...));
}

inline void require(bool holds, std::string_view rule, Fault fault = Fault::kInvalidArgument) {
  if (!holds) throw Failure(fault, std::string(rule));
}

// What a pointer argument points to.
template <typename T>
T& at(T* pointer) {
  require(pointer != nullptr, "a pointer is null", Fault::kNullPointer);
  return *pointer;
}

// For a mistake that hardware would punish silently, or whose status callers tend to drop. Prints
// it and aborts the process, unless on_violation is "count".
void flag(const std::string& violation);

std::string text_setting(std::string_view name, std::string_view otherwise);
double number_setting(std::string_view name, double otherwise);

// Counts the call and returns the code injected into it, if any.
std::optional<int> enter(std::string_view call);
// Prints the failure, as SDKs do, and keeps it for take_last_failure().
void report(std::string_view call, const Failure& failure);
// The text of this thread's latest failure; reading clears it.
std::string take_last_failure();

// The frame of each SDK function. `body` returns a code, or nothing for 0.
template <typename Body>
int call(std::string_view name, int (*code_of)(Fault), const Body& body) {
  if (const auto code = enter(name)) return *code;
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return 0;
    } else {
      return body();
    }
  } catch (const Failure& failure) {
    report(name, failure);
    return code_of(failure.fault());
  }
}

// Adds to a count of anynpu_sim_live().
void count_live(const std::string& kind, int64_t change);

// A value that is never used twice and faults when dereferenced.
void* new_handle();

// The live objects of one kind. Make it with `new`: SDK calls may come during exit.
template <typename T>
class Handles {
 public:
  explicit Handles(std::string kind) : kind_(std::move(kind)) {}

  void* add(std::shared_ptr<T> object) {
    const std::scoped_lock lock(mutex_);
    count_live(kind_, 1);
    return objects_.emplace(new_handle(), std::move(object)).first->first;
  }

  std::shared_ptr<T> get(const void* handle) const {
    const std::scoped_lock lock(mutex_);
    return find(handle)->second;
  }

  std::shared_ptr<T> remove(const void* handle) {
    const std::scoped_lock lock(mutex_);
    auto object = objects_.extract(find(handle)).mapped();
    count_live(kind_, -1);
    return object;
  }

  size_t size() const {
    const std::scoped_lock lock(mutex_);
    return objects_.size();
  }

 private:
  auto find(const void* handle) const {
    const auto found = objects_.find(const_cast<void*>(handle));
    if (found != objects_.end()) return found;
    refuse(handle == nullptr ? Fault::kNullPointer : Fault::kBadHandle, "{} is not a live {}",
           handle, kind_);
  }

  std::string kind_;
  mutable std::mutex mutex_;
  std::unordered_map<void*, std::shared_ptr<T>> objects_;
};

}  // namespace sim
