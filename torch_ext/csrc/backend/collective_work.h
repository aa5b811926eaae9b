// c10d's Work for a collective.
#pragma once

#include <ATen/record_function.h>

#include "backend/queued_work.h"

namespace anynpu::torch_ext {

class GroupExecutor::CollectiveWork : public QueuedWork {
 public:
  CollectiveWork(GroupExecutor& executor, WorkName work_name, CollectiveRequest&& request)
      : QueuedWork(executor, *executor.collectives_, work_name,
                   at::hasCallbacks() ? std::optional(request.inputs()) : std::nullopt),
        request_(std::move(request)) {}

  virtual void start() {
    add_queue_reference();
    queue_.submit(*this);
  }

  std::vector<at::Tensor> result() override { return request_.results(); }
  Milliseconds getTimeout() const override { return request_.timeout; }

 protected:
  virtual void execute(bool on_worker) {
    run_request(request_, executor_->group(), executor_->device_, on_worker);
  }

  CollectiveRequest request_;

 private:
  // A callback on the worker may wait for this work's future, as PowerSGD's does.
  void mark_urgent() override {
    executor_->as_user_call(
        [&] { queue_.needs_caller() ? queue_.wait(*this) : queue_.mark_urgent(*this); });
  }

  void run(bool on_worker) noexcept override {
    std::exception_ptr error;
    try {
      execute(on_worker);
    } catch (...) {
      error = translated(std::current_exception());
    }
    finish(error);
  }
};

}  // namespace anynpu::torch_ext
