#include "backend/work_queue.h"

#include <pthread.h>

#include <algorithm>

#include "anynpu/error.h"

namespace anynpu::torch_ext {
namespace {

// How long the worker leaves a job to a thread that may wait for it. The worker also ticks at this
// pace while jobs keep coming, so that submitting them takes no system call.
constexpr std::chrono::milliseconds kWorkerDelay{1};

}  // namespace

WorkQueue::ExclusiveAccess::ExclusiveAccess(WorkQueue& queue) : queue_(queue) {
  Lock lock(queue.mutex_);
  queue.run_jobs_until(lock, [&queue, earlier = queue.submitted_] {
    return queue.is_free() && (queue.jobs_.empty() || queue.jobs_.front()->number_ > earlier);
  });
  queue.runner_.store(std::this_thread::get_id(), std::memory_order_relaxed);
}

WorkQueue::ExclusiveAccess::~ExclusiveAccess() {
  const Lock lock(queue_.mutex_);
  queue_.runner_.store({}, std::memory_order_relaxed);
  queue_.changed_.notify_all();
  queue_.wake_worker();
}

void WorkQueue::submit(OrderedJob& job) {
  const Lock lock(mutex_);
  job.number_ = ++submitted_;
  job.due_ = Clock::now() + kWorkerDelay;
  if (job.is_urgent_) urgent_through_ = job.number_;
  jobs_.push_back(&job);
  changed_.notify_all();
  wake_worker();
}

void WorkQueue::mark_urgent(OrderedJob& job) {
  const Lock lock(mutex_);
  job.is_urgent_ = true;
  urgent_through_ = std::max(urgent_through_, job.number_);
  wake_worker();
}

void WorkQueue::wait(OrderedJob& job) {
  Lock lock(mutex_);
  run_jobs_until(lock, [&] { return job.has_run(); });
  wake_worker();
}

bool WorkQueue::wait_until(OrderedJob& job, Clock::time_point deadline) {
  mark_urgent(job);
  Lock lock(mutex_);
  return sleep_until(lock, deadline, [&] { return job.has_run(); });
}

bool WorkQueue::wait_until_idle(Clock::time_point deadline) {
  Lock lock(mutex_);
  return sleep_until(lock, deadline, [&] { return is_free() && jobs_.empty(); });
}

bool WorkQueue::needs_caller() {
  const Lock lock(mutex_);
  return is_stopped_ || worker_.get_id() == std::this_thread::get_id();
}

void WorkQueue::stop(bool join) {
  Lock lock(mutex_);
  is_stopped_ = true;
  std::thread worker = std::move(worker_);
  worker_woken_.notify_one();
  lock.unlock();
  if (!worker.joinable()) return;
  if (join && worker.get_id() != std::this_thread::get_id()) {
    worker.join();
  } else {
    worker.detach();
  }
}

void WorkQueue::run_next(Lock& lock, bool on_worker) {
  OrderedJob& job = *jobs_.front();
  jobs_.pop_front();
  runner_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  lock.unlock();
  job.run(on_worker);
  lock.lock();
  runner_.store({}, std::memory_order_relaxed);
  job.has_run_ = true;
  changed_.notify_all();
  // An urgent job has callbacks, which may wait for later jobs.
  if (job.is_urgent_) wake_worker();
  lock.unlock();
  job.release();
  lock.lock();
}

template <typename Reached>
void WorkQueue::run_jobs_until(Lock& lock, const Reached& reached) {
  while (!reached()) {
    if (is_reentered()) {
      fail(ANYNPU_INVALID_ARGUMENT, "a signal handler can't wait for a group that it interrupted");
    }
    if (is_free() && !jobs_.empty()) {
      run_next(lock, /*on_worker=*/false);
      continue;
    }
    ++waiters_;
    const bool may_go_on = sleep(lock, kNever);
    --waiters_;
    if (!may_go_on) {
      wake_worker();
      fail_interrupted();
    }
  }
}

template <typename Reached>
bool WorkQueue::sleep_until(Lock& lock, Clock::time_point deadline, const Reached& reached) {
  while (!reached()) {
    if (Clock::now() >= deadline) return false;
    if (!sleep(lock, deadline)) fail_interrupted();
  }
  return true;
}

// Returns false if interrupted. Signal handlers take the GIL, so they run without the lock.
bool WorkQueue::sleep(Lock& lock, Clock::time_point deadline) {
  const auto until = std::min(deadline, Clock::now() + kPollInterval);
  if (changed_.wait_until(lock, until) == std::cv_status::no_timeout) return true;
  lock.unlock();
  const bool was_interrupted = interrupted();
  lock.lock();
  return !was_interrupted;
}

void WorkQueue::wake_worker() {
  if (jobs_.empty() || is_stopped_) return;
  if (!worker_.joinable()) {
    worker_ = std::thread([self = shared_from_this()] { self->work(); });
  } else if (is_worker_parked_ || jobs_.front()->number_ <= urgent_through_) {
    is_worker_parked_ = false;
    worker_woken_.notify_one();
  }
}

void WorkQueue::work() {
  pthread_setname_np(pthread_self(), "anynpu-work");
  Lock lock(mutex_);
  for (uint64_t seen = 0;;) {
    if (!jobs_.empty() && is_free() && waiters_ == 0) {
      const OrderedJob& next = *jobs_.front();
      if (const auto due = next.due_; next.number_ > urgent_through_ && Clock::now() < due) {
        worker_woken_.wait_until(lock, due);
      } else {
        run_next(lock, /*on_worker=*/true);
      }
    } else if (is_stopped_) {
      return;
    } else if (seen != submitted_) {
      seen = submitted_;
      worker_woken_.wait_for(lock, kWorkerDelay);
    } else {
      is_worker_parked_ = true;
      worker_woken_.wait(lock);
      is_worker_parked_ = false;
    }
  }
}

}  // namespace anynpu::torch_ext
