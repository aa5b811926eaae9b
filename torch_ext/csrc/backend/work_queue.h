// Runs jobs one at a time and in order, on whichever thread can best afford it.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "backend/interrupts.h"

namespace anynpu::torch_ext {

class OrderedJob {
 public:
  [[nodiscard]] bool has_run() const { return has_run_; }

 protected:
  ~OrderedJob() = default;

 private:
  friend class WorkQueue;

  virtual void run(bool on_worker) noexcept = 0;
  // The queue's last use of the job. Later jobs may already run, so this may block or submit.
  virtual void release() noexcept = 0;

  std::atomic<bool> has_run_ = false;
  bool is_urgent_ = false;
  uint64_t number_ = 0;  // its place in the order, from 1
  Clock::time_point due_;
};

// Ranks usually fill all cores, so waking a thread costs more than a small collective. A thread
// that waits for a job therefore runs it, and the worker takes only the jobs that are urgent or
// that no thread has waited for within a millisecond. Waits throw ANYNPU_INTERRUPTED on Ctrl-C.
class WorkQueue : public std::enable_shared_from_this<WorkQueue> {
 public:
  // Waits for all earlier jobs, and holds back later ones while it lives.
  class ExclusiveAccess {
   public:
    explicit ExclusiveAccess(WorkQueue& queue);
    ExclusiveAccess(const ExclusiveAccess&) = delete;
    ExclusiveAccess& operator=(const ExclusiveAccess&) = delete;
    ~ExclusiveAccess();

   private:
    WorkQueue& queue_;
  };

  void submit(OrderedJob& job);
  // Has the job run as soon as it can, for a caller that will not wait() for it.
  void mark_urgent(OrderedJob& job);
  // wait() and wait_until() also take a job that is yet to be submitted.
  void wait(OrderedJob& job);
  bool wait_until(OrderedJob& job, Clock::time_point deadline);
  bool wait_until_idle(Clock::time_point deadline);

  // Whether this thread is inside a job or has exclusive access, as a signal handler may be.
  [[nodiscard]] bool is_reentered() const { return runner_ == std::this_thread::get_id(); }
  // Whether the caller must run an urgent job itself: it is the worker, or the worker has stopped.
  [[nodiscard]] bool needs_caller();
  // The worker ends after the jobs that it has; waiting threads run later ones.
  void stop(bool join);

 private:
  using Lock = std::unique_lock<std::mutex>;

  [[nodiscard]] bool is_free() const { return runner_ == std::thread::id(); }
  void run_next(Lock& lock, bool on_worker);
  template <typename Reached>
  void run_jobs_until(Lock& lock, const Reached& reached);
  template <typename Reached>
  bool sleep_until(Lock& lock, Clock::time_point deadline, const Reached& reached);
  bool sleep(Lock& lock, Clock::time_point deadline);
  void wake_worker();
  void work();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<OrderedJob*> jobs_;
  uint64_t submitted_ = 0;
  uint64_t urgent_through_ = 0;  // the worker runs jobs up to this number without delay
  std::atomic<std::thread::id> runner_;
  int waiters_ = 0;  // sleeping threads that will run the next job

  std::condition_variable worker_woken_;
  std::thread worker_;
  bool is_worker_parked_ = false;
  bool is_stopped_ = false;
};

}  // namespace anynpu::torch_ext
