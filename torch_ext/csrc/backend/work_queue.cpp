#include "backend/work_queue.h"

#include <pthread.h>

#include <algorithm>

#include "anynpu/error.h"

namespace anynpu::torch_ext {
namespace {

// How long a job waits for a thread to come for it. The worker also ticks at this pace while jobs
// keep coming, so that submitting them takes no system call.
constexpr std::chrono::milliseconds kGrace{1};

}  // namespace

WorkQueue::Turn::Turn(WorkQueue& queue) : queue_(queue) {
  Lock lock(queue.mutex_);
  queue.help_until(lock, [&queue, earlier = queue.submitted_] {
    return queue.is_free() && (queue.jobs_.empty() || queue.jobs_.front()->ticket_ > earlier);
  });
  queue.runner_.store(std::this_thread::get_id(), std::memory_order_relaxed);
}

WorkQueue::Turn::~Turn() {
  const Lock lock(queue_.mutex_);
  queue_.runner_.store({}, std::memory_order_relaxed);
  queue_.changed_.notify_all();
  queue_.call_worker();
}

void WorkQueue::submit(Job& job) {
  const Lock lock(mutex_);
  job.ticket_ = ++submitted_;
  job.due_ = Clock::now() + kGrace;
  if (job.is_hurried_) hurried_ = job.ticket_;
  jobs_.push_back(&job);
  changed_.notify_all();
  call_worker();
}

void WorkQueue::hurry(Job& job) {
  const Lock lock(mutex_);
  job.is_hurried_ = true;
  hurried_ = std::max(hurried_, job.ticket_);
  call_worker();
}

void WorkQueue::wait(Job& job) {
  Lock lock(mutex_);
  help_until(lock, [&] { return job.has_run(); });
  call_worker();
}

bool WorkQueue::wait_until(Job& job, Clock::time_point deadline) {
  hurry(job);
  Lock lock(mutex_);
  return watch_until(lock, deadline, [&] { return job.has_run(); });
}

bool WorkQueue::wait_until_idle(Clock::time_point deadline) {
  Lock lock(mutex_);
  return watch_until(lock, deadline, [&] { return is_free() && jobs_.empty(); });
}

bool WorkQueue::needs_caller() {
  const Lock lock(mutex_);
  return is_stopped_ || worker_.get_id() == std::this_thread::get_id();
}

void WorkQueue::stop(bool join) {
  Lock lock(mutex_);
  is_stopped_ = true;
  std::thread worker = std::move(worker_);
  worker_called_.notify_one();
  lock.unlock();
  if (!worker.joinable()) return;
  if (join && worker.get_id() != std::this_thread::get_id()) {
    worker.join();
  } else {
    worker.detach();
  }
}

void WorkQueue::run_next(Lock& lock, bool on_worker) {
  Job& job = *jobs_.front();
  jobs_.pop_front();
  runner_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  lock.unlock();
  job.run(on_worker);
  lock.lock();
  runner_.store({}, std::memory_order_relaxed);
  job.has_run_ = true;
  changed_.notify_all();
  // A hurried job has callbacks, which may wait for later jobs.
  if (job.is_hurried_) call_worker();
  lock.unlock();
  job.retire();
  lock.lock();
}

template <typename Reached>
void WorkQueue::help_until(Lock& lock, const Reached& reached) {
  while (!reached()) {
    if (is_reentered()) {
      fail(ANYNPU_INVALID_ARGUMENT, "a signal handler can't wait for a group that it interrupted");
    }
    if (is_free() && !jobs_.empty()) {
      run_next(lock, /*on_worker=*/false);
      continue;
    }
    ++helpers_;
    const bool may_go_on = sleep(lock, kNever);
    --helpers_;
    if (!may_go_on) {
      call_worker();
      fail_interrupted();
    }
  }
}

template <typename Reached>
bool WorkQueue::watch_until(Lock& lock, Clock::time_point deadline, const Reached& reached) {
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

void WorkQueue::call_worker() {
  if (jobs_.empty() || is_stopped_) return;
  if (!worker_.joinable()) {
    worker_ = std::thread([self = shared_from_this()] { self->work(); });
  } else if (is_worker_parked_ || jobs_.front()->ticket_ <= hurried_) {
    is_worker_parked_ = false;
    worker_called_.notify_one();
  }
}

void WorkQueue::work() {
  pthread_setname_np(pthread_self(), "anynpu_work");
  Lock lock(mutex_);
  for (uint64_t seen = 0;;) {
    if (!jobs_.empty() && is_free() && helpers_ == 0) {
      const Job& next = *jobs_.front();
      if (const auto due = next.due_; next.ticket_ > hurried_ && Clock::now() < due) {
        worker_called_.wait_until(lock, due);
      } else {
        run_next(lock, /*on_worker=*/true);
      }
    } else if (is_stopped_) {
      return;
    } else if (seen != submitted_) {
      seen = submitted_;
      worker_called_.wait_for(lock, kGrace);
    } else {
      is_worker_parked_ = true;
      worker_called_.wait(lock);
      is_worker_parked_ = false;
    }
  }
}

}  // namespace anynpu::torch_ext
