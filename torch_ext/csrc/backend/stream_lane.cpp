// The lane for memory that only the device can touch, with NCCL's stream semantics.
#include <c10/core/StreamGuard.h>

#include <deque>

#include "backend/queued_work.h"

namespace anynpu::torch_ext {
namespace {

// A blocking call is queued on the current stream, and an asynchronous one on a stream of the
// lane's own. Core's tracker watches both.
class StreamLane final : public Lane {
 public:
  StreamLane(std::shared_ptr<Group> group, c10::Device device)
      : Lane(std::move(group), device),
        runtime_(device.type()),
        stream_(runtime_.getStreamFromGlobalPool(device, /*isHighPriority=*/true)),
        future_stream_(runtime_.getStreamFromGlobalPool(device, /*isHighPriority=*/true)) {}

  void synchronize() override {
    guarded([&] {
      const WorkQueue::Turn turn(collectives());
      before_blocking_call();
      const QueueMark all = group().mark();
      poll_until(kNever,
                 [&] { return group().has_reached(all) && is_idle(context_for(device())); });
    });
    free_finished_orphans();
  }

 private:
  class StreamWork;

  // The tensors of work whose handle has gone, which the device may still use.
  struct Orphan {
    std::shared_ptr<Event> end;
    Request request;
  };

  [[nodiscard]] std::shared_ptr<Event> record(c10::Stream stream) const {
    const Context context = context_for(stream);
    auto event = std::make_shared<Event>(*context.plugin, context.device);
    event->record(context.stream);
    return event;
  }

  c10::intrusive_ptr<CollectiveWork> make_work(Label label, Request&& request) override;

  void before_blocking_call() override {
    if (latest_end_) std::exchange(latest_end_, nullptr)->block(context_for(device()));
  }
  void after_blocking_call() override {
    note_awaited(group().mark());
    free_finished_orphans();
  }

  void note_awaited(QueueMark mark) {
    const std::lock_guard lock(orphans_mutex_);
    awaited_ = {std::max(awaited_.launched, mark.launched), std::max(awaited_.gated, mark.gated)};
  }

  void free_finished_orphans() {
    std::vector<Orphan> finished;  // freeing a tensor may take the GIL, so these outlive the lock
    const std::lock_guard lock(orphans_mutex_);
    for (; !orphans_.empty() && orphans_.front().end->has_passed(); orphans_.pop_front()) {
      finished.push_back(std::move(orphans_.front()));
    }
  }

  // What the program has waited for is done as far as it can tell, so that gets its whole timeout.
  bool drain() override {
    const auto group = shared_group();
    std::unique_lock lock(orphans_mutex_);
    const QueueMark awaited = awaited_;
    lock.unlock();
    poll_until(kNever, [&] { return group->has_reached(awaited); });
    if (!Lane::drain()) return false;
    const QueueMark all = group->mark();
    return poll_until(Clock::now() + kLinger, [&] { return group->has_reached(all); }) &&
           poll_until(Clock::now() + message_timeout(),
                      [&] { return !group->has_buffered_sends(); });
  }
  void after_leaving() override {
    latest_end_.reset();
    free_finished_orphans();
  }

  c10::impl::VirtualGuardImpl runtime_;
  c10::Stream stream_;
  // A future's events go here, so that they do not wait for the group's later work.
  c10::Stream future_stream_;
  std::shared_ptr<Event> latest_end_;  // of asynchronous work; needs the turn

  std::mutex orphans_mutex_;
  std::deque<Orphan> orphans_;
  QueueMark awaited_;
};

// It is launched as a job, because an SDK may block the launching thread until the peers come.
class StreamLane::StreamWork final : public CollectiveWork {
 public:
  StreamWork(StreamLane& lane, Label label, Request&& request)
      : CollectiveWork(lane, label, std::move(request)),
        owner_(lane),
        issued_on_(lane.runtime_.getStream(lane.device())),
        ready_(lane.record(issued_on_)) {}

  ~StreamWork() override {
    if (!end_ || is_ordered_ || owner_.is_closed()) return;
    const std::lock_guard lock(owner_.orphans_mutex_);
    owner_.orphans_.push_back({std::move(end_), std::move(request_)});
  }

  void start() override {
    owner_.free_finished_orphans();
    CollectiveWork::start();
    queue_.hurry(*this);  // the device should not idle while a thread is waited for
  }

  bool isCompleted() override {
    if (!CollectiveWork::isCompleted()) return false;
    if (exception_) std::rethrow_exception(exception_);
    return owner_.guarded([&] { return end_->done(); });
  }

  // Blocks the current stream, and the host only until the launch unless it is given a timeout.
  bool wait(Milliseconds timeout) override {
    const auto deadline = Clock::now() + bounded(timeout);
    CollectiveWork::wait(timeout);
    owner_.guarded([&] {
      if (timeout != kNoTimeout && !poll_until(deadline, [&] { return end_->done(); })) {
        fail_unfinished(title_, timeout);
      }
      const c10::Stream stream = owner_.runtime_.getStream(owner_.device());
      if (!end_->done()) end_->block(context_for(stream));
      // Memory that is freed now is reused after this work, however far the host runs ahead.
      if (stream == issued_on_) is_ordered_ = true;
      owner_.note_awaited(mark_);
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
  void fulfil(c10::ivalue::Future& future) override {
    const c10::StreamGuard guard(owner_.future_stream_);
    translate_errors([&] { end_->block(context_for(owner_.future_stream_)); });
    owner_.note_awaited(mark_);
    future.markCompleted(result());
  }

  StreamLane& owner_;
  c10::Stream issued_on_;
  std::shared_ptr<Event> ready_;
  std::shared_ptr<Event> end_;
  QueueMark mark_;
  std::atomic<bool> is_ordered_ = false;
};

c10::intrusive_ptr<Lane::CollectiveWork> StreamLane::make_work(Label label, Request&& request) {
  return c10::make_intrusive<StreamWork>(*this, label, std::move(request));
}

}  // namespace

std::unique_ptr<Lane> make_stream_lane(std::shared_ptr<Group> group, c10::Device device) {
  return std::make_unique<StreamLane>(std::move(group), device);
}

}  // namespace anynpu::torch_ext
