// A CNCL communicator whose abort does not block, and does not free what another thread is about
// to use.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>

#include "plugins/cambricon/sdk/sdk.h"

namespace anynpu::cambricon {

// Thread-safe.
class Communicator {
 public:
  // Takes over the handle.
  Communicator(cnclComm_t handle, int device) : handle_(handle), device_(device) {}
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  // Throws after an abort.
  void use(const std::function<void(cnclComm_t)>& body);
  void check_health();
  void abort(const Error& cause);

 private:
  cnclComm_t handle_;
  int device_;
  std::mutex mutex_;
  std::condition_variable unused_;
  int users_ = 0;
  std::optional<Error> failure_;
  std::thread aborting_;
};

}  // namespace anynpu::cambricon
