// One card's CNNL handle and what it has been seen to compute correctly.
#pragma once

#include <mutex>
#include <set>

#include "plugins/cambricon/kernels.h"

namespace anynpu::cambricon {

class Device {
 public:
  // The first use of a device runs the known-answer check, and throws if that fails.
  static Device& current();

  [[nodiscard]] bool supports(const Op& op) const;
  void launch(const Op& op, const anynpu_call& launch);

 private:
  explicit Device(int index);

  [[nodiscard]] std::optional<Kernel> kernel_for(const Op& op) const;

  std::mutex mutex_;  // the handle is bound to one queue at a time
  Owned<cnnlHandle_t, &Cnnl::cnnlCreate, &Cnnl::cnnlDestroy> handle_;
  std::set<Ability> abilities_;
};

}  // namespace anynpu::cambricon
