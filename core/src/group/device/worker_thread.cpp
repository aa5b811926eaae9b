#include "group/device/worker_thread.h"

#include <pthread.h>

#include "warn.h"

namespace anynpu::group {

void WorkerThread::Inbox::post(Job job) {
  const std::lock_guard lock(mutex_);
  if (is_stopped_) return;
  if (!thread_.joinable()) thread_ = std::thread([self = shared_from_this()] { self->work(); });
  jobs_.push_back(std::move(job));
  changed_.notify_all();
}

void WorkerThread::Inbox::nap(RunningClock::duration longest) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, longest, [&] { return !jobs_.empty() || is_stopped_; });
}

void WorkerThread::Inbox::work() {
  pthread_setname_np(pthread_self(), name_);
  warn_on_failure([&] { plugin_.check(plugin_.runtime.set_device(device_)); });
  std::unique_lock lock(mutex_);
  for (;;) {
    changed_.wait(lock, [&] { return !jobs_.empty() || is_stopped_; });
    if (jobs_.empty()) return;
    is_running_a_job_ = true;
    {
      const Job job = std::move(jobs_.front());
      jobs_.pop_front();
      lock.unlock();
      job();
    }
    lock.lock();
    is_running_a_job_ = false;
    if (is_stopped_) changed_.notify_all();
  }
}

void WorkerThread::stop(std::chrono::milliseconds patience) {
  Inbox& inbox = *inbox_;
  std::unique_lock lock(inbox.mutex_);
  inbox.is_stopped_ = true;
  inbox.changed_.notify_all();
  std::thread thread = std::move(inbox.thread_);
  if (!thread.joinable()) return;
  const bool has_ended =
      thread.get_id() != std::this_thread::get_id() && inbox.changed_.wait_for(lock, patience, [&] {
        return inbox.jobs_.empty() && !inbox.is_running_a_job_;
      });
  lock.unlock();
  has_ended ? thread.join() : thread.detach();
}

}  // namespace anynpu::group
