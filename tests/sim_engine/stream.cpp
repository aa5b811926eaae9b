#include "sim_engine/stream.h"

#include <condition_variable>
#include <deque>
#include <map>
#include <thread>
#include <vector>

#include "sim_engine/control.h"

namespace sim {
namespace {

using Lock = std::unique_lock<std::mutex>;

struct Task {
  std::function<void()> work;
  Cost cost;
  Mark after;
  Clock::time_point due;
};

struct Scheduler {
  std::mutex mutex;  // guards every queue
  std::vector<std::weak_ptr<Queue>> queues;
  std::map<int, std::mutex> compute_units;  // by device
};

Scheduler& scheduler() {
  static auto* const instance = new Scheduler;
  return *instance;
}

}  // namespace

struct Queue {
  int device = 0;
  std::mutex* compute_unit = nullptr;
  std::deque<Task> tasks;  // not yet started
  uint64_t queued = 0;
  uint64_t wanted = 0;  // tasks up to here are no longer held back
  uint64_t finished = 0;
  bool running = false;
  bool has_worker = false;
  bool worker_is_idle = false;
  bool closed = false;
  std::optional<Failure> failure;
  std::condition_variable wake_worker;
  std::condition_variable progressed;
};

namespace {

void hurry(Queue& queue, uint64_t position) {
  if (position <= std::max(queue.wanted, queue.finished)) return;
  queue.wanted = position;
  queue.wake_worker.notify_one();
}

void perform(const Queue& queue, const Task& task) {
  const double gflops = task.cost.flops > 0 ? number_setting("compute_gflops", 0) : 0;
  if (gflops == 0) return task.work();
  const std::scoped_lock unit(*queue.compute_unit);
  const auto end =
      Clock::now() + std::chrono::duration<double, std::nano>(task.cost.flops / gflops);
  task.work();
  std::this_thread::sleep_until(end);
}

void run_next(Queue& queue, Lock& lock) {
  queue.running = true;
  std::optional<Failure> failure;
  {
    const Task task = std::move(queue.tasks.front());
    queue.tasks.pop_front();
    lock.unlock();
    try {
      task.after.wait();
      if (task.work) perform(queue, task);
    } catch (const Failure& error) {
      failure = error;
    }
  }  // The task's buffers are free before anyone learns that it has finished.
  lock.lock();
  if (!queue.failure) queue.failure = failure;
  queue.running = false;
  ++queue.finished;
  queue.progressed.notify_all();
}

void work_through(const std::shared_ptr<Queue>& queue) {
  Lock lock(scheduler().mutex);
  while (!queue->closed || !queue->tasks.empty()) {
    if (queue->tasks.empty()) {
      queue->worker_is_idle = true;
      queue->wake_worker.wait(lock);
    } else if (queue->running) {
      queue->progressed.wait(lock);
    } else if (const auto due = queue->tasks.front().due;
               queue->wanted <= queue->finished && Clock::now() < due) {
      queue->wake_worker.wait_until(lock, due);
    } else {
      run_next(*queue, lock);
    }
  }
}

void await_room(Queue& queue) {
  const auto depth = uint64_t(number_setting("queue_depth", 4096));
  Lock lock(scheduler().mutex);
  while (queue.queued - queue.finished >= depth) {
    hurry(queue, queue.finished + 1);
    queue.progressed.wait(lock);
  }
}

Mark push(const std::shared_ptr<Queue>& queue, Task task) {
  if (!task.cost.meets_peers) await_room(*queue);
  const std::chrono::duration<double, std::milli> lag(number_setting("lag_ms", 10));
  task.due = Clock::now() + std::chrono::duration_cast<Clock::duration>(lag);
  const Lock lock(scheduler().mutex);
  queue->tasks.push_back(std::move(task));
  if (!std::exchange(queue->has_worker, true)) std::thread(work_through, queue).detach();
  if (std::exchange(queue->worker_is_idle, false)) queue->wake_worker.notify_one();
  return {.queue = queue, .position = ++queue->queued};
}

void throw_failure(const Mark& mark) {
  if (!mark.queue) return;
  const Lock lock(scheduler().mutex);
  if (const auto failure = std::exchange(mark.queue->failure, std::nullopt)) {
    throw Failure(*failure);
  }
}

bool query(const Mark& mark) {
  const bool reached = mark.reached();
  throw_failure(mark);
  return reached;
}

void await(const Mark& mark, Timeout timeout = {}) {
  mark.wait(timeout);
  throw_failure(mark);
}

}  // namespace

bool Mark::reached() const {
  if (!queue) return true;
  const Lock lock(scheduler().mutex);
  hurry(*queue, position);
  return queue->finished >= position;
}

void Mark::wait(Timeout timeout) const {
  if (!queue) return;
  const auto deadline = Clock::now() + timeout.value_or(std::chrono::years(1));
  Lock lock(scheduler().mutex);
  while (queue->finished < position) {
    // The waiter runs what cannot block, which saves two thread switches.
    if (!queue->running && !queue->tasks.front().cost.meets_peers &&
        !queue->tasks.front().after.queue && Clock::now() < deadline) {
      run_next(*queue, lock);
      continue;
    }
    hurry(*queue, position);
    if (queue->progressed.wait_until(lock, deadline) == std::cv_status::timeout) {
      require(queue->finished >= position, "the wait for a stream timed out", Fault::kTimeout);
    }
  }
}

Stream::Stream(int device) : queue_(std::make_shared<Queue>()) {
  const Lock lock(scheduler().mutex);
  queue_->device = device;
  queue_->compute_unit = &scheduler().compute_units[device];
  std::erase_if(scheduler().queues, [](const auto& queue) { return queue.expired(); });
  scheduler().queues.push_back(queue_);
}

Stream::~Stream() {
  const Lock lock(scheduler().mutex);
  queue_->closed = true;
  queue_->wake_worker.notify_one();
}

int Stream::device() const { return queue_->device; }

Mark Stream::enqueue(std::function<void()> work, Cost cost) {
  return push(queue_, {.work = std::move(work), .cost = cost});
}

void Stream::wait_for_room() const { await_room(*queue_); }

void Stream::wait_for(const Mark& mark) {
  if (mark.queue && mark.queue != queue_) push(queue_, {.after = mark});
}

Mark Stream::mark() const {
  const Lock lock(scheduler().mutex);
  return {.queue = queue_, .position = queue_->queued};
}

bool Stream::idle() const { return query(mark()); }

void Stream::synchronize(Timeout timeout) const { await(mark(), timeout); }

void synchronize_device(int device) {
  std::vector<Mark> marks;
  {
    const Lock lock(scheduler().mutex);
    for (const auto& weak : scheduler().queues) {
      const auto queue = weak.lock();
      if (!queue || queue->device != device) continue;
      marks.push_back({.queue = queue, .position = queue->queued});
      hurry(*queue, queue->queued);
    }
  }
  for (const Mark& mark : marks) mark.wait();
  for (const Mark& mark : marks) throw_failure(mark);
}

void Event::record(Stream& stream) {
  const std::scoped_lock lock(mutex_);
  time_ = std::make_shared<Clock::time_point>();
  mark_ = stream.enqueue([time = time_] { *time = Clock::now(); });
}

Mark Event::mark() const {
  const std::scoped_lock lock(mutex_);
  return mark_;
}

bool Event::done() const { return query(mark()); }

void Event::synchronize() const { await(mark()); }

Clock::time_point Event::time() const {
  const std::scoped_lock lock(mutex_);
  require(time_ != nullptr, "an event to be timed was never recorded");
  require(mark_.reached(), "an event to be timed is not done");
  return *time_;
}

double Event::milliseconds_until(const Event& end) const {
  return std::chrono::duration<double, std::milli>(end.time() - time()).count();
}

}  // namespace sim
