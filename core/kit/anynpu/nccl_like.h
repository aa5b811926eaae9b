// A communicator of any library that is shaped like NCCL. Header-only.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <thread>

#include "anynpu/sdk_calls.h"

#pragma GCC visibility push(hidden)
namespace anynpu::sdk {

constexpr bool has_nccl_form(anynpu_collective_kind kind) {
  return reduces(kind) || kind == ANYNPU_BROADCAST || kind == ANYNPU_ALL_GATHER;
}

// Thread-safe. `Library` names the types Handle, Type and Op, and has static functions that throw.
// Those that NCCL has take their arguments in its order:
//   broadcast, all_reduce, reduce, all_gather, reduce_scatter
//   group_start, group_end, send, recv     for transfer() only; the last two count bytes
//   check(handle, device), destroy(handle, device)
//   abort(handle, device)                  optional; it frees the handle too
template <typename Library>
class NcclLikeCommunicator {
 public:
  using Handle = Library::Handle;

  // Takes over the handle.
  NcclLikeCommunicator(Handle handle, int device, int rank)
      : handle_(handle), device_(device), rank_(rank) {}
  NcclLikeCommunicator(const NcclLikeCommunicator&) = delete;
  NcclLikeCommunicator& operator=(const NcclLikeCommunicator&) = delete;
  // A communicator that was never closed was never handed out, so its peers may not release theirs.
  ~NcclLikeCommunicator() {
    if (is_closed_) return;
    warn_on_failure([&] {
      abort("the group could not be made");
      close();
    });
  }

  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] int rank() const { return rank_; }

  // Calls body(handle), or throws after an abort.
  template <typename Body>
  void use(const Body& body) {
    std::unique_lock lock(mutex_);
    if (abort_reason_) throw Error(ANYNPU_ABORTED, *abort_reason_);
    ++users_;
    lock.unlock();
    Cleanup steps;
    steps.run([&] { body(handle_); });
    lock.lock();
    --users_;
    unused_.notify_one();
    steps.finish();
  }

  // For has_nccl_form() kinds with even parts. `op` counts only for those that reduce.
  void launch(const Collective& c, Library::Type type, Library::Op op, const anynpu_call& call) {
    void* send = c.send != nullptr ? c.send->data : nullptr;
    void* recv = c.recv != nullptr ? c.recv->data : nullptr;
    const size_t count = (c.send != nullptr ? c.send : c.recv)->count;
    use([&](Handle handle) {
      if (count == 0) return;  // on every rank
      switch (c.kind) {
        case ANYNPU_BROADCAST:
          return Library::broadcast(recv, recv, count, type, c.root, handle, call.stream);
        case ANYNPU_ALL_REDUCE:
          return Library::all_reduce(send, recv, count, type, op, handle, call.stream);
        case ANYNPU_REDUCE:
          return Library::reduce(send, recv, count, type, op, c.root, handle, call.stream);
        case ANYNPU_ALL_GATHER:
          return Library::all_gather(send, recv, count, type, handle, call.stream);
        default:
          return Library::reduce_scatter(send, recv, count, type, op, handle, call.stream);
      }
    });
  }

  void transfer(std::span<const Message> messages, const anynpu_call& call) {
    use([&](Handle handle) {
      Library::group_start();
      Cleanup steps;
      steps.run([&] {
        for (const auto& [is_send, peer, tag, dtype, buffer] : messages) {
          const size_t bytes = buffer.count * size_of(dtype);
          is_send != 0 ? Library::send(buffer.data, bytes, peer, handle, call.stream)
                       : Library::recv(buffer.data, bytes, peer, handle, call.stream);
        }
      });
      steps.run(Library::group_end);  // an open group would swallow this thread's later calls
      steps.finish();
    });
  }

  void check_health() {
    use([&](Handle handle) { Library::check(handle, device_); });
  }

  // Does not block.
  void abort(const std::string& reason) {
    const std::lock_guard lock(mutex_);
    if (abort_reason_) return;
    abort_reason_ = reason;
    if constexpr (requires { Library::abort(handle_, device_); }) {
      aborting_ = std::thread([this] {
        // A call that takes longer waits for a peer inside the library, and only this can end it.
        constexpr std::chrono::milliseconds kTimeToLeaveCall{200};
        std::unique_lock waiting(mutex_);
        unused_.wait_for(waiting, kTimeToLeaveCall, [this] { return users_ == 0; });
        waiting.unlock();
        warn_on_failure([&] { Library::abort(handle_, device_); });
      });
    }
  }

  void close() {
    is_closed_ = true;
    aborting_.joinable() ? aborting_.join() : Library::destroy(handle_, device_);
  }

 private:
  Handle handle_;
  int device_;
  int rank_;
  bool is_closed_ = false;
  std::mutex mutex_;
  std::condition_variable unused_;
  int users_ = 0;
  std::optional<std::string> abort_reason_;
  std::thread aborting_;
};

// The comm table's slots, for an anynpu_comm that derives from the class above.
template <typename Comm>
struct NcclLikeSlots {
  static void destroy(Comm* comm) { std::unique_ptr<Comm>(comm)->close(); }
  static void abort(Comm* comm, const char* reason) { comm->abort(reason); }
  static void async_error(Comm* comm) { comm->check_health(); }
};

}  // namespace anynpu::sdk
#pragma GCC visibility pop
