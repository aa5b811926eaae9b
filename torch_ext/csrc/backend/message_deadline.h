// How long somebody may wait for a send or a receive.
#pragma once

#include <optional>

#include "backend/interrupts.h"
#include "bridge.h"

namespace anynpu::torch_ext {

// On a card a message comes after its stream's earlier work, and that time does not count.
class MessageDeadline {
 public:
  MessageDeadline(Milliseconds timeout, std::optional<c10::Stream> stream)
      : timeout_(timeout), stream_(stream) {}

  // To be asked every kPollInterval.
  Milliseconds time_left() {
    const auto now = Clock::now();
    // Most waits end before this, and need no event.
    if (stream_ && now - start_ >= std::min(timeout_, kPollInterval)) {
      const Context context = context_for(*std::exchange(stream_, std::nullopt));
      earlier_work_.emplace(*context.plugin, context.device).record(context.stream);
    }
    if (earlier_work_ && earlier_work_->has_passed()) earlier_work_.reset();
    if (earlier_work_) start_ = now;
    return std::chrono::ceil<Milliseconds>(start_ + timeout_ - now);
  }

 private:
  Milliseconds timeout_;
  std::optional<c10::Stream> stream_;
  Clock::time_point start_ = Clock::now();
  std::optional<Event> earlier_work_;
};

}  // namespace anynpu::torch_ext
