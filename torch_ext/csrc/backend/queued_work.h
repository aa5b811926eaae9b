// c10d's Work for collectives and messages.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/StreamGuard.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "backend/lane.h"

namespace anynpu::torch_ext {

// Work that ends as a job in one of the lane's queues.
class Lane::QueuedWork : public c10d::Work, public Job {
 public:
  bool isCompleted() override {
    if (!has_run()) hurry();
    return has_run();
  }

  bool wait(Milliseconds timeout) override {
    lane_->guarded([&] {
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
    if (!has_run()) hurry();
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

  void abort() override { lane_->abort(std::format("{} was aborted", title_)); }

 protected:
  QueuedWork(Lane& lane, WorkQueue& queue, Label label,
             const std::optional<std::vector<at::Tensor>>& profiled)
      : Work(lane.rank_, label.type, profiled ? label.title : nullptr, profiled),
        lane_(lane.shared_from_this()),
        queue_(queue),
        title_(label.title) {}

  virtual bool await(Clock::time_point deadline) {
    if (deadline != kNever) return queue_.wait_until(*this, deadline);
    queue_.wait(*this);
    return true;
  }

  virtual void hurry() {
    lane_->guarded([&] { queue_.hurry(*this); });
  }

  [[nodiscard]] virtual std::vector<c10::Device> future_devices() const { return {}; }
  virtual void fulfil(c10::ivalue::Future& future) { future.markCompleted(result()); }

  WorkPtr self() { return WorkPtr::unsafe_reclaim_from_nonowning(this); }
  // The queue's reference, which outlives a dropped handle; retire() gives it up.
  void keep() { c10::raw::intrusive_ptr::incref(this); }
  void drop() { c10::raw::intrusive_ptr::decref(this); }

  std::shared_ptr<Lane> lane_;
  WorkQueue& queue_;
  const char* title_;

 private:
  void retire() noexcept override {
    try {
      complete_future();
    } catch (const std::exception& error) {
      log(ANYNPU_LOG_WARNING, std::format("a callback of {} threw: {}", title_, error.what()));
    }
    drop();
  }

  // Returns the future, if there is one and another thread is completing it.
  c10::intrusive_ptr<c10::ivalue::Future> complete_future() {
    {
      const std::lock_guard lock(mutex_);
      if (!future_ || std::exchange(is_future_claimed_, true)) return future_;
    }
    try {
      exception_ ? future_->setError(exception_) : fulfil(*future_);
    } catch (...) {
      if (future_->completed()) throw;  // from a callback
      future_->setError(std::current_exception());
    }
    return {};
  }

  c10::intrusive_ptr<c10::ivalue::Future> future_;
  bool is_future_claimed_ = false;
};

class Lane::CollectiveWork : public QueuedWork {
 public:
  CollectiveWork(Lane& lane, Label label, Request&& request)
      : QueuedWork(lane, *lane.collectives_, label,
                   at::hasCallbacks() ? std::optional(request.inputs()) : std::nullopt),
        request_(std::move(request)) {}

  virtual void start() {
    keep();
    queue_.submit(*this);
  }

  std::vector<at::Tensor> result() override { return request_.results(); }
  Milliseconds getTimeout() const override { return request_.timeout; }

 protected:
  virtual void execute(bool on_worker) {
    run_request(request_, lane_->group(), lane_->device_, on_worker);
  }

  Request request_;

 private:
  // A callback on the worker may wait for this work's future, as PowerSGD's does.
  void hurry() override {
    lane_->guarded([&] { queue_.needs_caller() ? queue_.wait(*this) : queue_.hurry(*this); });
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

class Lane::MessageWork final : public QueuedWork {
 public:
  MessageWork(Lane& lane, const Envelope& envelope)
      : QueuedWork(lane, *lane.arrivals_, envelope.label(),
                   at::hasCallbacks() ? std::optional(std::vector{envelope.tensor}) : std::nullopt),
        message_(envelope.tensor, envelope.is_send, envelope.peer, envelope.tag),
        timeout_(envelope.timeout) {
    const c10::Device device = lane.device_;
    if (!device.is_cpu()) stream_ = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  }

  void start() {
    // The deadline starts when somebody waits: a receive may be posted long before it is needed.
    const Context context = context_for_call(lane_->device_, kLongestTimeout);
    lane_->message_timeout_ = timeout_;
    const auto group = lane_->shared_group();
    keep();
    lane_->unfinished_sends_ += message_.message().is_send;
    try {
      group->post(message_.message(), context,
                  [this](int peer, const std::exception_ptr& error) { arrive(peer, error); });
    } catch (...) {
      lane_->unfinished_sends_ -= message_.message().is_send;
      drop();
      throw;
    }
  }

  bool isCompleted() override {
    if (!QueuedWork::isCompleted()) return false;
    if (exception_ && stream_) std::rethrow_exception(exception_);  // as all work on a device does
    return true;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    if (!has_arrived_ && !lane_->is_settled_ && !has_future_wait_.exchange(true)) {
      keep();
      future_wait_.deadline = Clock::now() + timeout_;
      lane_->future_waits_->submit(future_wait_);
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
  struct FutureWait final : Job {
    explicit FutureWait(MessageWork& work) : work(work) {}

    void run(bool /*on_worker*/) noexcept override {
      const auto has_ended = [&] { return work.has_arrived_ || work.lane_->is_settled_; };
      if (!poll_until(deadline, has_ended)) work.time_out();
    }
    void retire() noexcept override { work.drop(); }

    MessageWork& work;
    Clock::time_point deadline;
  };

  void time_out() {
    if (const auto group = lane_->find_group()) group->time_out(message_.message(), timeout_);
  }

  void arrive(int peer, const std::exception_ptr& error) {
    peer_ = peer;
    error_ = error;
    lane_->unfinished_sends_ -= message_.message().is_send;
    has_arrived_.store(true, std::memory_order_release);
    queue_.submit(*this);
  }

  bool await(Clock::time_point deadline) override {
    const auto can_go_on = [this] {
      return has_arrived_.load(std::memory_order_acquire) || lane_->is_closed_;
    };
    const auto end = deadline != kNever ? deadline : Clock::now() + timeout_;
    while (!can_go_on()) {
      const auto left = std::chrono::ceil<Milliseconds>(end - Clock::now());
      if (left.count() <= 0 && deadline != kNever) return false;
      if (left.count() <= 0) {
        time_out();
        lane_->shared_group()->check_health();
      }
      if (const auto group = lane_->find_group()) {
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
  std::atomic<bool> has_arrived_ = false;
  std::atomic<bool> has_future_wait_ = false;
  FutureWait future_wait_{*this};
  int peer_ = -1;
  std::exception_ptr error_;
};

}  // namespace anynpu::torch_ext
