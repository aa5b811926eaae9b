// Runs every step of a clean-up, even after one has failed, and then reports the first failure.
#pragma once

#include <exception>

namespace anynpu::ascend {

class Cleanup {
 public:
  // Whether the step succeeded.
  template <typename Step>
  bool run(const Step& step) {
    try {
      step();
      return true;
    } catch (...) {
      if (!failure_) failure_ = std::current_exception();
      return false;
    }
  }

  void finish() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  std::exception_ptr failure_;
};

}  // namespace anynpu::ascend
