// One Work for all that was issued while coalescing.
#pragma once

#include <algorithm>
#include <vector>

#include "backend/group_executor.h"

namespace anynpu::torch_ext {

class BatchWork final : public c10d::Work {
 public:
  BatchWork(int rank, std::vector<WorkPtr> works)
      : Work(rank, c10d::OpType::COALESCED), works_(std::move(works)) {}

  bool isCompleted() override { return std::ranges::all_of(works_, &Work::isCompleted); }
  bool isSuccess() const override { return !exception(); }
  std::exception_ptr exception() const override {
    const auto failed = std::ranges::find_if_not(works_, &Work::isSuccess);
    return failed == works_.end() ? nullptr : (*failed)->exception();
  }
  bool wait(Milliseconds timeout) override {
    const auto deadline = Clock::now() + bounded(timeout);
    for (const WorkPtr& work : works_) {
      const auto left = std::chrono::ceil<Milliseconds>(deadline - Clock::now());
      work->wait(timeout == kNoTimeout ? kNoTimeout : std::max(left, Milliseconds(1)));
    }
    return true;
  }
  void synchronize() override { std::ranges::for_each(works_, &Work::synchronize); }
  void abort() override { std::ranges::for_each(works_, &Work::abort); }

  std::vector<at::Tensor> result() override {
    std::vector<at::Tensor> tensors;
    for (const WorkPtr& work : works_)
      std::ranges::move(work->result(), std::back_inserter(tensors));
    return tensors;
  }

  // Each link of the chain orders the current streams after one more work.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    using c10::ivalue::Future;
    std::vector<c10::intrusive_ptr<Future>> futures;
    std::vector<c10::Device> devices;
    for (const WorkPtr& work : works_) {
      std::ranges::copy(futures.emplace_back(work->getFuture())->devices(),
                        std::back_inserter(devices));
    }
    const auto type = c10::ListType::ofTensors();
    auto chain = c10::make_intrusive<Future>(type, devices);
    chain->markCompleted(result());
    for (const auto& future : futures) {
      chain = chain->thenAsync(
          [future, type](Future& earlier) {
            return future->then(
                [tensors = earlier.value()](Future& own) { return (own.value(), tensors); }, type);
          },
          type);
    }
    return chain;
  }

 private:
  std::vector<WorkPtr> works_;
};

}  // namespace anynpu::torch_ext
