// The executor for memory that only the device can touch, with NCCL's stream semantics.
#include <c10/core/StreamGuard.h>

#include <deque>

#include "backend/collective_work.h"

namespace anynpu::torch_ext {
namespace {

// A blocking call is queued on the current stream, and an asynchronous one on a stream of the
// executor's own. Core's tracker watches both.
class StreamExecutor final : public GroupExecutor {
 public:
  StreamExecutor(std::shared_ptr<Group> group, c10::Device device)
      : GroupExecutor(std::move(group), device),
        runtime_(device.type()),
        stream_(runtime_.getStreamFromGlobalPool(device, /*isHighPriority=*/true)),
        future_stream_(runtime_.getStreamFromGlobalPool(device, /*isHighPriority=*/true)) {}

  void synchronize() override {
    as_user_call([&] {
      const WorkQueue::ExclusiveAccess access(collectives());
      before_blocking_call();
      const QueueMark all = group().mark();
      poll_until(kNever,
                 [&] { return group().has_reached(all) && is_idle(context_for(device())); });
    });
    free_dropped_work();
  }

 private:
  class StreamWork;

  // The tensors of work whose handle has gone, which the device may still use.
  struct DroppedWork {
    std::shared_ptr<Event> end;
    CollectiveRequest request;
  };

  [[nodiscard]] std::shared_ptr<Event> record(c10::Stream stream) const {
    const Context context = context_for(stream);
    auto event = std::make_shared<Event>(*context.plugin, context.device);
    event->record(context.stream);
    return event;
  }

  c10::intrusive_ptr<CollectiveWork> make_work(WorkName work_name,
                                               CollectiveRequest&& request) override;

  void before_blocking_call() override {
    if (latest_end_) std::exchange(latest_end_, nullptr)->block(context_for(device()));
  }
  void after_blocking_call() override {
    record_awaited(group().mark());
    free_dropped_work();
  }

  void record_awaited(QueueMark mark) {
    const std::lock_guard lock(dropped_mutex_);
    awaited_ = {std::max(awaited_.launched, mark.launched), std::max(awaited_.gated, mark.gated)};
  }

  void free_dropped_work() {
    // Freeing a tensor may take the GIL, so these outlive the lock.
    std::vector<DroppedWork> finished;
    const std::lock_guard lock(dropped_mutex_);
    for (; !dropped_.empty() && dropped_.front().end->has_passed(); dropped_.pop_front()) {
      finished.push_back(std::move(dropped_.front()));
    }
  }

  // The program takes the work that it has waited for to be done, so that work gets its whole
  // timeout.
  bool drain() override {
    const auto group = shared_group();
    std::unique_lock lock(dropped_mutex_);
    const QueueMark awaited = awaited_;
    lock.unlock();
    poll_until(kNever, [&] { return group->has_reached(awaited); });
    if (!GroupExecutor::drain()) return false;
    const QueueMark all = group->mark();
    return poll_until(Clock::now() + kDrainTimeout, [&] { return group->has_reached(all); }) &&
           poll_until(Clock::now() + message_timeout(),
                      [&] { return !group->has_buffered_sends(); });
  }
  void after_leaving() override {
    latest_end_.reset();
    free_dropped_work();
  }

  c10::impl::VirtualGuardImpl runtime_;
  c10::Stream stream_;
  // A future's events go here, so that they do not wait for the group's later work.
  c10::Stream future_stream_;
  std::shared_ptr<Event> latest_end_;  // of asynchronous work; needs exclusive access

  std::mutex dropped_mutex_;
  std::deque<DroppedWork> dropped_;
  QueueMark awaited_;
};

// A collective is launched from the queue, because an SDK may block the launching thread until the
// peers come.
class StreamExecutor::StreamWork final : public CollectiveWork {
 public:
  StreamWork(StreamExecutor& executor, WorkName work_name, CollectiveRequest&& request)
      : CollectiveWork(executor, work_name, std::move(request)),
        owner_(executor),
        issued_on_(executor.runtime_.getStream(executor.device())),
        ready_(executor.record(issued_on_)) {}

  ~StreamWork() override {
    if (!end_ || is_ordered_ || owner_.is_closed()) return;
    const std::lock_guard lock(owner_.dropped_mutex_);
    owner_.dropped_.push_back({std::move(end_), std::move(request_)});
  }

  void start() override {
    owner_.free_dropped_work();
    CollectiveWork::start();
    queue_.mark_urgent(*this);  // the device should not idle until some thread waits
  }

  bool isCompleted() override {
    if (!CollectiveWork::isCompleted()) return false;
    if (exception_) std::rethrow_exception(exception_);
    return owner_.as_user_call([&] { return end_->done(); });
  }

  // Blocks the current stream, and the host only until the launch unless it is given a timeout.
  bool wait(Milliseconds timeout) override {
    const auto deadline = Clock::now() + bounded(timeout);
    CollectiveWork::wait(timeout);
    owner_.as_user_call([&] {
      if (timeout != kNoTimeout && !poll_until(deadline, [&] { return end_->done(); })) {
        fail_unfinished(title_, timeout);
      }
      const c10::Stream stream = owner_.runtime_.getStream(owner_.device());
      if (!end_->done()) end_->block(context_for(stream));
      // Memory that is freed now is reused after this work, however far the host runs ahead.
      if (stream == issued_on_) is_ordered_ = true;
      owner_.record_awaited(mark_);
    });
    return true;
  }
  void synchronize() override { wait(kNoTimeout); }
  void blockCurrentStream() override { wait(kNoTimeout); }

 private:
  void execute(bool on_worker) override {
    const c10::StreamGuard guard(owner_.stream_);
    std::exchange(ready_, nullptr)->block(context_for(owner_.stream_));
    CollectiveWork::execute(on_worker);
    owner_.latest_end_ = end_ = owner_.record(owner_.stream_);
    mark_ = owner_.group().mark();
  }

  std::vector<c10::Device> future_devices() const override { return {owner_.device()}; }
  // The future's own events order those who use it after this work.
  void set_future_value(c10::ivalue::Future& future) override {
    const c10::StreamGuard guard(owner_.future_stream_);
    translate_errors([&] { end_->block(context_for(owner_.future_stream_)); });
    owner_.record_awaited(mark_);
    future.markCompleted(result());
  }

  StreamExecutor& owner_;
  c10::Stream issued_on_;
  std::shared_ptr<Event> ready_;
  std::shared_ptr<Event> end_;
  QueueMark mark_;
  std::atomic<bool> is_ordered_ = false;
};

c10::intrusive_ptr<GroupExecutor::CollectiveWork> StreamExecutor::make_work(
    WorkName work_name, CollectiveRequest&& request) {
  return c10::make_intrusive<StreamWork>(*this, work_name, std::move(request));
}

}  // namespace

std::unique_ptr<GroupExecutor> make_stream_executor(std::shared_ptr<Group> group,
                                                    c10::Device device) {
  return std::make_unique<StreamExecutor>(std::move(group), device);
}

}  // namespace anynpu::torch_ext
