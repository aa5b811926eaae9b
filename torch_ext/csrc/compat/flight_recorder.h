// Feeds PyTorch's flight recorder. Its hook attaches to a process group that has its name, and
// c10d has no call that tells every backend of that moment.
#pragma once

#include <atomic>
#include <memory>
#include <string>

namespace c10d {
class FlightRecorderHook;
class ProcessGroup;
}  // namespace c10d

namespace anynpu::torch_ext::compat {

class FlightRecorder {
 public:
  FlightRecorder();

  // Does nothing unless the user asked for the recorder, and nothing a second time.
  void attach(c10d::ProcessGroup& group);
  // For a split or wrapped backend, which is not told when its group has been named. Called after
  // each operation, so that the record starts with the second.
  void attach_by_name(const std::string& group_name) {
    if (is_wanted_.load(std::memory_order_relaxed)) resolve_and_attach(group_name);
  }
  // The hook holds the process group, which holds the backend, so this must end the cycle.
  void detach();

 private:
  void resolve_and_attach(const std::string& group_name);

  std::atomic<bool> is_wanted_;
  std::shared_ptr<c10d::FlightRecorderHook> hook_;
};

}  // namespace anynpu::torch_ext::compat
