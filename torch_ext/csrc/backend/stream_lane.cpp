// The lane for memory that only the device can touch, with NCCL's stream semantics.
#include <ATen/record_function.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <pthread.h>

#include <deque>

#include "backend/lane.h"

namespace anynpu::torch_ext {
namespace {

constexpr std::chrono::milliseconds kWatchInterval{50};
// How long bare messages wait for the others of their exchange.
constexpr std::chrono::milliseconds kGatherTime{100};

class StreamWork;

// Work goes to a stream of the lane's own, after what the caller's stream holds. A watchdog thread
// runs while any is unfinished.
class StreamLane final : public Lane {
 public:
  StreamLane(std::shared_ptr<Group> group, c10::Device device)
      : Lane(std::move(group), device),
        runtime_(device.type()),
        stream_(runtime_.getStreamFromGlobalPool(device, /*isHighPriority=*/true)) {}
  ~StreamLane() override {
    if (watchdog_.joinable()) watchdog_.detach();
  }

  WorkPtr submit(Label label, Request&& request, bool is_async) override;
  void run(const Op& op, Milliseconds timeout) override;
  WorkPtr submit(const Envelope& envelope) override;
  void flush() override {
    if (!has_gathered_) return;
    guarded([&] {
      const WorkQueue::Turn turn(collectives());
      launch_gathered();
    });
  }
  void synchronize() override {
    flush();
    guarded([&] {
      {
        const WorkQueue::Turn turn(collectives());
        follow_current_stream();
      }
      poll_until(kNever, [&] { return (shared_group()->check_health(), stream_.query()); });
    });
  }

 private:
  friend StreamWork;
  using StreamWorkPtr = c10::intrusive_ptr<StreamWork>;

  [[nodiscard]] c10::Stream current_stream() const { return runtime_.getStream(device()); }
  [[nodiscard]] Context context(Milliseconds timeout) const {
    Context context = context_for(stream_);
    context.timeout = timeout;
    return context;
  }

  // These three need the turn.
  void follow_current_stream();
  template <typename Body>
  void launch(StreamWork& work, const Body& body);
  void launch_gathered();

  void track(StreamWork& work);
  // Ends the work that the device has done; after a failure, all work. Returns whether none is
  // left.
  bool review();
  void call_watchdog();
  void watch();
  bool drain(Clock::time_point deadline) override;
  void stop_threads() override;

  c10::impl::VirtualGuardImpl runtime_;
  c10::Stream stream_;

  std::vector<StreamWorkPtr> gathered_;  // messages that are yet to be launched; needs the turn
  std::atomic<bool> has_gathered_ = false;
  std::atomic<Clock::time_point> gathered_until_ = kNever;

  std::mutex mutex_;
  std::deque<StreamWorkPtr> unfinished_;
  Clock::time_point first_since_;  // when the first of them became the first
  std::exception_ptr failure_;
  std::condition_variable stopping_;
  std::thread watchdog_;
  bool is_watched_ = false;
  bool is_stopped_ = false;
};

class StreamWork final : public c10d::Work {
 public:
  StreamWork(StreamLane& lane, Label label, std::vector<at::Tensor> inputs,
             std::vector<at::Tensor> results, Milliseconds timeout)
      : Work(lane.rank(), label.type, at::hasCallbacks() ? label.title : nullptr, inputs),
        lane_(std::static_pointer_cast<StreamLane>(lane.shared_from_this())),
        title_(label.title),
        timeout_(timeout),
        issued_on_(lane.current_stream()),
        end_(lane.device().type()),
        inputs_(std::move(inputs)),
        results_(std::move(results)) {}

  bool isCompleted() override {
    lane_->flush();
    lane_->guarded([&] { lane_->review(); });
    return Work::isCompleted();
  }

  // Blocks the current stream, and the host only when given a timeout.
  bool wait(Milliseconds timeout) override {
    if (timeout != kNoTimeout) {
      lane_->guarded([&] {
        if (poll_until(Clock::now() + bounded(timeout), [&] { return isCompleted(); })) return;
        fail_unfinished(title_, timeout);
      });
    }
    synchronize();
    return true;
  }

  void synchronize() override {
    if (!is_launched_) lane_->flush();
    lane_->guarded([&] {
      // In this order, or a failure between the two reads would pass for success.
      const bool is_done = Work::isCompleted();
      if (const auto error = exception()) std::rethrow_exception(error);
      if (is_done) return;
      lane_->shared_group()->check_health();
      const c10::Stream stream = lane_->current_stream();
      end_.block(stream);
      // Memory that is freed now is reused after this work, however far the host runs ahead.
      if (stream == issued_on_) is_ordered_ = true;
    });
  }

  void blockCurrentStream() override { synchronize(); }

  // Complete at once: the future's own events order those who use it after this work.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    if (!is_launched_) lane_->flush();
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                           std::vector{lane_->device()});
    if (const auto error = exception()) {
      future->setError(error);
    } else {
      const c10::StreamGuard guard(lane_->stream_);
      future->markCompleted(results_);
    }
    return future;
  }

  std::vector<at::Tensor> result() override { return results_; }
  Milliseconds getTimeout() const override { return timeout_; }
  int sourceRank() const override { return message_ ? message_->message().peer : -1; }
  void abort() override { lane_->abort(std::format("{} was aborted", title_)); }

 private:
  friend StreamLane;

  // Lets go of the tensors once only the watchdog holds this work and they are safe to reuse.
  void shed(std::vector<at::Tensor>& freed) {
    if (!is_ordered_ || c10::raw::intrusive_ptr::use_count(this) > 1) return;
    for (auto* tensors : {&inputs_, &results_}) {
      std::ranges::move(*tensors, std::back_inserter(freed));
      tensors->clear();
    }
  }

  // The host's part has ended; the profiler times the device apart.
  void end_profile() {
    const std::lock_guard lock(mutex_);
    if (recordFunctionEndCallback_) std::exchange(recordFunctionEndCallback_, nullptr)();
  }

  void end(const std::exception_ptr& error) { finish(error); }

  std::shared_ptr<StreamLane> lane_;
  const char* title_;
  Milliseconds timeout_;
  c10::Stream issued_on_;
  c10::Event end_;
  std::atomic<bool> is_launched_ = false;
  std::atomic<bool> is_ordered_ = false;
  std::vector<at::Tensor> inputs_;
  std::vector<at::Tensor> results_;
  std::optional<TensorMessage> message_;
};

WorkPtr StreamLane::submit(Label label, Request&& request, bool is_async) {
  auto work = c10::make_intrusive<StreamWork>(*this, label, request.inputs(), request.results(),
                                              request.timeout);
  launch(*work, [&] { run_request(request, group(), device()); });
  if (!is_async) work->synchronize();
  return work;
}

void StreamLane::run(const Op& op, Milliseconds timeout) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the names are literals
  const Label label{c10d::OpType::UNKNOWN, name_of(op.kind).data()};
  const auto work = c10::make_intrusive<StreamWork>(*this, label, std::vector<at::Tensor>(),
                                                    std::vector<at::Tensor>(), timeout);
  launch(*work, [&] { group().run(op, context(timeout)); });
  work->synchronize();
}

// A lone send blocks the stream until the peer receives, so two ranks that each send and then
// receive would wait for ever. Bare messages are therefore gathered until someone needs them, and
// go as one transfer. Only a send to a higher rank can't be part of such a cycle.
WorkPtr StreamLane::submit(const Envelope& envelope) {
  const Message route{
      .is_send = envelope.is_send ? 1 : 0, .peer = envelope.peer, .tag = envelope.tag};
  if (!guarded([&] { return shared_group()->is_stream_ordered(route); })) {
    return Lane::submit(envelope);
  }
  auto work = c10::make_intrusive<StreamWork>(*this, envelope.label(), std::vector{envelope.tensor},
                                              std::vector{envelope.tensor}, envelope.timeout);
  guarded([&] {
    const WorkQueue::Turn turn(collectives());
    // The group refuses this, and should do so now and for this message alone.
    if (envelope.peer == ANYNPU_ANY_SOURCE)
      group().transfer({&route, 1}, context(envelope.timeout));
    group().check_health();
    follow_current_stream();
    {
      const c10::StreamGuard guard(stream_);
      work->message_.emplace(envelope.tensor, envelope.is_send, envelope.peer, envelope.tag);
    }
    gathered_.push_back(work);
    gathered_until_ = envelope.is_batched ? kNever : Clock::now() + kGatherTime;
    has_gathered_ = true;
    if (gathered_.size() == 1 && !envelope.is_batched && envelope.is_send &&
        envelope.peer > rank()) {
      launch_gathered();
    } else {
      const std::lock_guard lock(mutex_);
      call_watchdog();
    }
  });
  work->end_profile();
  return work;
}

void StreamLane::follow_current_stream() {
  c10::Event ready(device().type());
  ready.record(current_stream());
  ready.block(stream_);
}

template <typename Body>
void StreamLane::launch(StreamWork& work, const Body& body) {
  guarded([&] {
    review();
    const WorkQueue::Turn turn(collectives());
    launch_gathered();
    follow_current_stream();
    const c10::StreamGuard guard(stream_);
    body();
    track(work);
  });
  work.end_profile();
}

void StreamLane::launch_gathered() {
  if (gathered_.empty()) return;
  const std::vector<StreamWorkPtr> works = std::exchange(gathered_, {});
  std::exception_ptr error;
  try {
    std::vector<Message> messages;
    messages.reserve(works.size());
    for (const auto& work : works) messages.push_back(work->message_->message());
    const c10::StreamGuard guard(stream_);
    group().transfer(messages, context(works.front()->timeout_));
    for (const auto& work : works) {
      work->message_->deliver();
      track(*work);
      work->message_->release();
    }
  } catch (...) {
    // The error belongs to these messages, not to the call that happened to launch them.
    error = translated(std::current_exception());
    for (const auto& work : works) work->end(error);
  }
  has_gathered_ = false;
  rethrow_interrupt();
}

void StreamLane::track(StreamWork& work) {
  work.end_.record(stream_);
  work.is_launched_ = true;
  const std::lock_guard lock(mutex_);
  if (unfinished_.empty()) first_since_ = Clock::now();
  unfinished_.push_back(StreamWorkPtr::unsafe_reclaim_from_nonowning(&work));
  call_watchdog();
}

bool StreamLane::review() {
  // Freeing a tensor may take the GIL, so these outlive the lock.
  std::vector<StreamWorkPtr> ended;
  std::vector<at::Tensor> freed;
  const std::lock_guard lock(mutex_);
  try {
    while (!unfinished_.empty()) {
      StreamWork& first = *unfinished_.front();
      const bool is_done = first.end_.query();
      // An abort also lets the stream go on, so the group is asked after the event.
      if (!failure_) shared_group()->check_health();
      if (!is_done) {
        if (failure_ || Clock::now() < first_since_ + first.timeout_) break;
        fail(ANYNPU_TIMEOUT, "{} timed out on the device after {}", first.title_, first.timeout_);
      }
      first.end(failure_);
      ended.push_back(std::move(unfinished_.front()));
      unfinished_.pop_front();
      first_since_ = Clock::now();
    }
  } catch (const std::exception& error) {
    if (!failure_) {
      failure_ = translated(std::current_exception());
      abort(text_of(error));
      log(ANYNPU_LOG_WARNING, std::format("a process group has failed: {}", text_of(error)));
    }
  }
  // Failed work stays here with its tensors, which the device may still touch.
  for (const auto& work : unfinished_) failure_ ? work->end(failure_) : work->shed(freed);
  return unfinished_.empty() || failure_;
}

void StreamLane::call_watchdog() {
  if (is_stopped_ || std::exchange(is_watched_, true)) return;
  if (watchdog_.joinable()) watchdog_.detach();
  watchdog_ = std::thread([this, self = shared_from_this()] { watch(); });
}

void StreamLane::watch() {
  pthread_setname_np(pthread_self(), "anynpu_watchdog");
  std::unique_lock lock(mutex_);
  while (!stopping_.wait_for(lock, kWatchInterval, [&] { return is_stopped_; })) {
    lock.unlock();
    if (Clock::now() >= gathered_until_.load()) flush();
    review();
    lock.lock();
    if (!has_gathered_ && (unfinished_.empty() || failure_)) break;
  }
  is_watched_ = false;
}

bool StreamLane::drain(Clock::time_point deadline) {
  if (!Lane::drain(deadline)) return false;
  const WorkQueue::Turn turn(collectives());
  launch_gathered();
  return poll_until(deadline, [&] { return review(); });
}

void StreamLane::stop_threads() {
  std::unique_lock lock(mutex_);
  is_stopped_ = true;
  std::thread watchdog = std::move(watchdog_);
  stopping_.notify_one();
  lock.unlock();
  if (watchdog.joinable()) watchdog.join();
  Lane::stop_threads();
  // Aborted work needs a moment to leave the device, and only then may its tensors go.
  for (int tries = 0; tries < 20; ++tries) {
    review();
    lock.lock();
    const bool is_empty = unfinished_.empty();
    lock.unlock();
    if (is_empty) break;
    std::this_thread::sleep_for(kWatchInterval);
  }
}

}  // namespace

std::unique_ptr<Lane> make_stream_lane(std::shared_ptr<Group> group, c10::Device device) {
  return std::make_unique<StreamLane>(std::move(group), device);
}

}  // namespace anynpu::torch_ext
