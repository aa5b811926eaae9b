// A thread that runs jobs in order, with a device current.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "anynpu/process.h"
#include "anynpu/registry.h"

namespace anynpu::group {

// The thread starts with the first job. A job may be stuck in an SDK for good, so it must own all
// that it uses, and it must not throw.
class WorkerThread {
 public:
  using Job = std::function<void()>;

  // May outlive the thread; jobs are then dropped.
  class Inbox : public std::enable_shared_from_this<Inbox> {
   public:
    Inbox(const char* name, const Plugin& plugin, int device)
        : name_(name), plugin_(plugin), device_(device) {}

    void post(Job job);
    // For a job that polls: sleeps that long, or until there is another job.
    void nap(RunningClock::duration longest);

   private:
    friend WorkerThread;

    void work();

    const char* name_;
    const Plugin& plugin_;
    int device_;
    std::mutex mutex_;
    std::condition_variable changed_;
    std::deque<Job> jobs_;
    std::thread thread_;
    bool is_running_a_job_ = false;
    bool is_stopped_ = false;
  };

  WorkerThread(const char* name, const Plugin& plugin, int device)
      : inbox_(std::make_shared<Inbox>(name, plugin, device)) {}
  WorkerThread(const WorkerThread&) = delete;
  WorkerThread& operator=(const WorkerThread&) = delete;
  ~WorkerThread() { stop(); }

  void post(Job job) const { inbox_->post(std::move(job)); }
  [[nodiscard]] const std::shared_ptr<Inbox>& inbox() const { return inbox_; }
  // Gives the jobs so far that long, and then leaves the thread behind.
  void stop(std::chrono::milliseconds patience = std::chrono::seconds(3));

 private:
  std::shared_ptr<Inbox> inbox_;
};

}  // namespace anynpu::group
