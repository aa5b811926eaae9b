#include "plugins/cambricon/communicator.h"

namespace anynpu::cambricon {
namespace {

// A call that takes longer is waiting for a peer inside CNCL, and only the abort can end it.
constexpr std::chrono::milliseconds kTimeToLeaveCall{200};

}  // namespace

Communicator::~Communicator() {
  if (aborting_.joinable()) {
    aborting_.join();
  } else {
    warn_on_failure([&] { call(&Cncl::cnclFreeComm, handle_); });
  }
}

void Communicator::use(const std::function<void(cnclComm_t)>& body) {
  std::unique_lock lock(mutex_);
  if (failure_) throw Error(*failure_);
  ++users_;
  lock.unlock();
  std::exception_ptr error;
  try {
    body(handle_);
  } catch (...) {
    error = std::current_exception();
  }
  lock.lock();
  --users_;
  unused_.notify_one();
  if (error) std::rethrow_exception(error);
}

void Communicator::check_health() {
  use([](cnclComm_t handle) {
    const cnclResult_t state = neuware().cnclGetCommAsyncError(handle);
    if (state != cnclResult_t{} && state != CNCL_RET_ASYNC_IN_PROGRESS) {
      throw error_of("cnclGetCommAsyncError", state);
    }
  });
}

void Communicator::abort(const Error& cause) {
  const std::lock_guard lock(mutex_);
  if (failure_) return;
  failure_ = cause;
  aborting_ = std::thread([this] {
    {
      std::unique_lock waiting(mutex_);
      unused_.wait_for(waiting, kTimeToLeaveCall, [this] { return users_ == 0; });
    }
    warn_on_failure([&] { call(&Cnrt::cnrtSetDevice, device_); });
    warn_on_failure([&] { call(&Cncl::cnclAbortComm, handle_); });
  });
}

}  // namespace anynpu::cambricon
