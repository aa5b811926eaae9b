// Moves large messages between two ranks' devices, on a communicator and a stream of their own.
#pragma once

#include <functional>
#include <memory>

#include "group/device/communicator.h"
#include "group/device/worker_thread.h"

namespace anynpu::group {

// A message whose buffer is ready on this rank.
struct PairMessage {
  Message message;
  uint64_t number;  // that its sender gave it
  Milliseconds timeout;
  std::function<void(std::exception_ptr)> done;
};

// A transfer is queued only when both ends are ready for it, so none waits for another's caller.
// The lower rank leads: it chooses the order, and tells the other. Thread-safe.
class PairChannel {
 public:
  PairChannel(const Plugin& plugin, int device, std::shared_ptr<GroupHealth> health, int peer,
              bool is_one_process);

  // For a send, before its header goes out; for a receive, once it has matched.
  void add(PairMessage message);

 private:
  struct Order {
    uint64_t leader_sends = 0;  // a message's number, or 0
    uint64_t follower_sends = 0;
  };
  class State;

  std::shared_ptr<State> state_;
  WorkerThread worker_;
};

}  // namespace anynpu::group
