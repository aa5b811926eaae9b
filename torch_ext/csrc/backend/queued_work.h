// What c10d's Work for collectives and for messages share: waits and futures.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "backend/group_executor.h"

namespace anynpu::torch_ext {

// Work that ends as a job in one of the executor's queues.
class GroupExecutor::QueuedWork : public c10d::Work, public OrderedJob {
 public:
  bool isCompleted() override {
    if (!has_run()) mark_urgent();
    return has_run();
  }

  bool wait(Milliseconds timeout) override {
    executor_->as_user_call([&] {
      if (has_run() || await(timeout == kNoTimeout ? kNever : Clock::now() + bounded(timeout)))
        return;
      fail_unfinished(title_, timeout);
    });
    rethrow_interrupt();
    if (const auto future = complete_future()) future->wait();
    if (c10d::allow_inflight_collective_as_graph_input()) c10d::unregister_work(self());
    if (exception_) std::rethrow_exception(exception_);
    return true;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    if (!has_run()) mark_urgent();
    {
      const std::lock_guard lock(mutex_);
      if (!future_) {
        future_ =
            c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), future_devices());
      }
    }
    if (has_run()) complete_future();
    return future_;
  }

  void abort() override { executor_->abort(std::format("{} was aborted", title_)); }

 protected:
  QueuedWork(GroupExecutor& executor, WorkQueue& queue, WorkName work_name,
             const std::optional<std::vector<at::Tensor>>& profiled)
      : Work(executor.rank_, work_name.type, profiled ? work_name.title : nullptr, profiled),
        executor_(executor.shared_from_this()),
        queue_(queue),
        title_(work_name.title) {}

  virtual bool await(Clock::time_point deadline) {
    if (deadline != kNever) return queue_.wait_until(*this, deadline);
    queue_.wait(*this);
    return true;
  }

  virtual void mark_urgent() {
    executor_->as_user_call([&] { queue_.mark_urgent(*this); });
  }

  [[nodiscard]] virtual std::vector<c10::Device> future_devices() const { return {}; }
  virtual void set_future_value(c10::ivalue::Future& future) { future.markCompleted(result()); }

  WorkPtr self() { return WorkPtr::unsafe_reclaim_from_nonowning(this); }
  // The queue holds a reference of its own, as the user may drop the handle; release() gives it up.
  void add_queue_reference() { c10::raw::intrusive_ptr::incref(this); }
  void drop_queue_reference() { c10::raw::intrusive_ptr::decref(this); }

  std::shared_ptr<GroupExecutor> executor_;
  WorkQueue& queue_;
  const char* title_;

 private:
  void release() noexcept override {
    try {
      complete_future();
    } catch (const std::exception& error) {
      log(ANYNPU_LOG_WARNING, std::format("a callback of {} threw: {}", title_, error.what()));
    }
    drop_queue_reference();
  }

  // Returns the future, if there is one and another thread is completing it.
  c10::intrusive_ptr<c10::ivalue::Future> complete_future() {
    {
      const std::lock_guard lock(mutex_);
      if (!future_ || std::exchange(is_future_claimed_, true)) return future_;
    }
    try {
      exception_ ? future_->setError(exception_) : set_future_value(*future_);
    } catch (...) {
      if (future_->completed()) throw;  // from a callback
      future_->setError(std::current_exception());
    }
    return {};
  }

  c10::intrusive_ptr<c10::ivalue::Future> future_;
  bool is_future_claimed_ = false;
};

}  // namespace anynpu::torch_ext
