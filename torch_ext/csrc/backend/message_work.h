// c10d's Work for a send or a receive.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/StreamGuard.h>

#include "backend/message_deadline.h"
#include "backend/queued_work.h"

namespace anynpu::torch_ext {

class GroupExecutor::MessageWork final : public QueuedWork {
 public:
  MessageWork(GroupExecutor& executor, const MessageRequest& request)
      : QueuedWork(executor, *executor.completions_, request.work_name(),
                   at::hasCallbacks() ? std::optional(std::vector{request.tensor}) : std::nullopt),
        message_(request.tensor, request.is_send, request.peer, request.tag),
        timeout_(request.timeout) {
    const c10::Device device = executor.device_;
    if (!device.is_cpu()) stream_ = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  }

  void start() {
    // The deadline starts when somebody waits: a receive may be posted long before it is needed.
    const Context context = context_for_call(executor_->device_, kLongestTimeout);
    executor_->message_timeout_ = timeout_;
    const auto group = executor_->shared_group();
    add_queue_reference();
    executor_->unfinished_sends_ += message_.message().is_send;
    try {
      group->post(message_.message(), context, [this](int peer, const std::exception_ptr& error) {
        on_message_ended(peer, error);
      });
    } catch (...) {
      executor_->unfinished_sends_ -= message_.message().is_send;
      drop_queue_reference();
      throw;
    }
  }

  bool isCompleted() override {
    if (!QueuedWork::isCompleted()) return false;
    if (exception_ && stream_) std::rethrow_exception(exception_);  // as all work on a device does
    return true;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    if (!has_message_ended_ && !executor_->is_stopped_ && !has_future_wait_.exchange(true)) {
      add_queue_reference();
      future_wait_.deadline.emplace(timeout_, stream_);
      executor_->future_waits_->submit(future_wait_);
    }
    return QueuedWork::getFuture();
  }

  std::vector<at::Tensor> result() override { return {message_.tensor()}; }
  Milliseconds getTimeout() const override { return timeout_; }
  int sourceRank() const override {
    TORCH_CHECK(has_run(), "the source rank is known only once the receive has ended");
    return peer_;
  }

 private:
  struct FutureWait final : OrderedJob {
    explicit FutureWait(MessageWork& work) : work(work) {}

    void run(bool /*on_worker*/) noexcept override {
      const auto has_ended = [&] { return work.has_message_ended_ || work.executor_->is_stopped_; };
      try {
        poll_until(kNever, [&] { return has_ended() || deadline->time_left().count() <= 0; });
        if (!has_ended()) work.time_out();
      } catch (const std::exception& error) {
        work.executor_->abort(text_of(error));
      }
      deadline.reset();
    }
    void release() noexcept override { work.drop_queue_reference(); }

    MessageWork& work;
    std::optional<MessageDeadline> deadline;
  };

  void time_out() {
    if (const auto group = executor_->find_group()) group->time_out(message_.message(), timeout_);
  }

  void on_message_ended(int peer, const std::exception_ptr& error) {
    peer_ = peer;
    error_ = error;
    executor_->unfinished_sends_ -= message_.message().is_send;
    has_message_ended_.store(true, std::memory_order_release);
    queue_.submit(*this);
  }

  bool await(Clock::time_point deadline) override {
    const auto can_go_on = [this] {
      return has_message_ended_.load(std::memory_order_acquire) || executor_->is_closed_;
    };
    MessageDeadline own_deadline(timeout_, stream_);
    while (!can_go_on()) {
      const auto left = deadline == kNever
                            ? own_deadline.time_left()
                            : std::chrono::ceil<Milliseconds>(deadline - Clock::now());
      if (left.count() <= 0 && deadline != kNever) return false;
      if (left.count() <= 0) {
        time_out();
        executor_->shared_group()->check_health();
      }
      if (const auto group = executor_->find_group()) {
        group->progress(can_go_on, std::min(left, kPollInterval));
      }
      if (!can_go_on() && interrupted()) fail_interrupted();
    }
    return QueuedWork::await(kNever);
  }

  void run(bool /*on_worker*/) noexcept override {
    try {
      if (error_) std::rethrow_exception(error_);
      const c10::OptionalStreamGuard guard(stream_);
      if (message_.deliver() && stream_) stream_->synchronize();
    } catch (...) {
      error_ = translated(std::current_exception());
    }
    finish(error_);
  }

  TensorMessage message_;
  Milliseconds timeout_;
  std::optional<c10::Stream> stream_;
  std::atomic<bool> has_message_ended_ = false;
  std::atomic<bool> has_future_wait_ = false;
  FutureWait future_wait_{*this};
  int peer_ = -1;
  std::exception_ptr error_;
};

}  // namespace anynpu::torch_ext
