// Turns c10d's many forms of each collective into requests.
#include <ATen/ops/zeros.h>

#include "backend/call.h"

namespace anynpu::torch_ext {

using c10d::OpType;

namespace {

// A monitored barrier's messages have these tags in turn, so that a late one meets no later
// barrier.
constexpr int kBarrierTags = 1 << 16;

void add_all_reduces(Call& call, c10::ArrayRef<at::Tensor> tensors, const c10d::ReduceOp& op) {
  call.set_reduce(op);
  for (const at::Tensor& tensor : tensors) {
    call.begin_step();
    call.reads(tensor);
    call.writes(tensor);
  }
}

}  // namespace

template <typename CallOptions>
WorkPtr Backend::submit(Call& call, const CallOptions& opts) {
  call.request.timeout = opts.timeout.count() > 0 ? bounded(opts.timeout) : timeout_.load();
  sequence_.fetch_add(1, std::memory_order_relaxed);
  Lane& lane = lane_for(call.device.value_or(c10::kCPU));
  return issued(lane.submit(call.label, std::move(call.request), opts.asyncOp));
}

WorkPtr Backend::issued(WorkPtr work) {
  if (needs_recorder_.load(std::memory_order_relaxed)) attach_recorder(nullptr);
  if (work && is_coalescing()) coalesced_.push_back(work);
  return work;
}

void Backend::check_rank(const char* what, int64_t rank) const {
  TORCH_CHECK_VALUE(rank >= 0 && rank < size_, what, " is ", rank, "; expected 0 to ", size_ - 1);
}

WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) {
  Call call(*this, ANYNPU_BROADCAST, {OpType::BROADCAST, "anynpu:broadcast"});
  call.begin_step();
  call.set_root(opts.rootRank) ? call.reads(call.only(tensors)) : call.writes(call.only(tensors));
  return submit(call, opts);
}

WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  Call call(*this, ANYNPU_ALL_REDUCE, {OpType::ALLREDUCE, "anynpu:all_reduce"});
  add_all_reduces(call, call.only(tensors), opts.reduceOp);
  return submit(call, opts);
}

WorkPtr Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  return allreduce(tensors, opts);
}

WorkPtr Backend::allreduce_coalesced(Tensors& tensors,
                                     const c10d::AllreduceCoalescedOptions& opts) {
  Call call(*this, ANYNPU_ALL_REDUCE, {OpType::ALLREDUCE_COALESCED, "anynpu:all_reduce"});
  add_all_reduces(call, tensors, opts.reduceOp);
  return submit(call, opts);
}

WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& opts) {
  Call call(*this, ANYNPU_REDUCE, {OpType::REDUCE, "anynpu:reduce"});
  call.set_reduce(opts.reduceOp);
  call.begin_step();
  call.reads(call.only(tensors));
  if (call.set_root(opts.rootRank)) call.writes(tensors[0]);
  return submit(call, opts);
}

WorkPtr Backend::allgather(TensorLists& outputs, Tensors& inputs,
                           const c10d::AllgatherOptions& opts) {
  Call call(*this, ANYNPU_ALL_GATHER, {OpType::ALLGATHER, "anynpu:all_gather"});
  call.begin_step();
  call.reads(call.only(inputs));
  call.writes_each(call.only(outputs), inputs[0]);
  return submit(call, opts);
}

// outputs[r][i] gets rank r's inputs[i].
WorkPtr Backend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                     const c10d::AllgatherOptions& opts) {
  Call call(*this, ANYNPU_ALL_GATHER, {OpType::ALLGATHER_COALESCED, "anynpu:all_gather"});
  for (const Tensors& list : outputs) call.check_pairs(list.size(), inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    Tensors parts;
    for (const Tensors& list : outputs) parts.push_back(list[i]);
    call.begin_step();
    call.reads(inputs[i]);
    call.writes_each(parts, inputs[i]);
  }
  return submit(call, opts);
}

WorkPtr Backend::all_gather_single(at::Tensor& output, at::Tensor& input,
                                   const c10d::AllgatherOptions& opts) {
  Call call(*this, ANYNPU_ALL_GATHER, {OpType::_ALLGATHER_BASE, "anynpu:all_gather"});
  call.begin_step();
  call.gathers(output, input);
  return submit(call, opts);
}

WorkPtr Backend::all_gather_single_coalesced(Tensors& outputs, Tensors& inputs,
                                             const c10d::AllgatherOptions& opts) {
  Call call(*this, ANYNPU_ALL_GATHER, {OpType::COALESCED, "anynpu:all_gather"});
  call.check_pairs(outputs.size(), inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    call.begin_step();
    call.gathers(outputs[i], inputs[i]);
  }
  return submit(call, opts);
}

WorkPtr Backend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                const c10d::ReduceScatterOptions& opts) {
  Call call(*this, ANYNPU_REDUCE_SCATTER, {OpType::REDUCE_SCATTER, "anynpu:reduce_scatter"});
  call.set_reduce(opts.reduceOp);
  call.begin_step();
  call.writes(call.only(outputs));
  call.reads_each(call.only(inputs), outputs[0]);
  return submit(call, opts);
}

WorkPtr Backend::reduce_scatter_single(at::Tensor& output, at::Tensor& input,
                                       const c10d::ReduceScatterOptions& opts) {
  Call call(*this, ANYNPU_REDUCE_SCATTER, {OpType::_REDUCE_SCATTER_BASE, "anynpu:reduce_scatter"});
  call.set_reduce(opts.reduceOp);
  call.begin_step();
  call.scatters(output, input);
  return submit(call, opts);
}

WorkPtr Backend::reduce_scatter_single_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::ReduceScatterOptions& opts) {
  Call call(*this, ANYNPU_REDUCE_SCATTER,
            {OpType::REDUCE_SCATTER_TENSOR_COALESCED, "anynpu:reduce_scatter"});
  call.set_reduce(opts.reduceOp);
  call.check_pairs(outputs.size(), inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    call.begin_step();
    call.scatters(outputs[i], inputs[i]);
  }
  return submit(call, opts);
}

WorkPtr Backend::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) {
  Call call(*this, ANYNPU_GATHER, {OpType::GATHER, "anynpu:gather"});
  call.begin_step();
  call.reads(call.only(inputs));
  if (call.set_root(opts.rootRank)) call.writes_each(call.only(outputs), inputs[0]);
  return submit(call, opts);
}

WorkPtr Backend::gather_single(at::Tensor& output, at::Tensor& input,
                               const c10d::GatherOptions& opts) {
  Call call(*this, ANYNPU_GATHER, {OpType::GATHER, "anynpu:gather"});
  call.begin_step();
  call.set_root(opts.rootRank) ? call.gathers(output, input) : call.reads(input);
  return submit(call, opts);
}

WorkPtr Backend::scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& opts) {
  Call call(*this, ANYNPU_SCATTER, {OpType::SCATTER, "anynpu:scatter"});
  call.begin_step();
  call.writes(call.only(outputs));
  if (call.set_root(opts.rootRank)) call.reads_each(call.only(inputs), outputs[0]);
  return submit(call, opts);
}

WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) {
  Call call(*this, ANYNPU_ALL_TO_ALL, {OpType::ALLTOALL, "anynpu:all_to_all"});
  call.check_list(outputs.size());
  call.begin_step();
  call.reads_each(inputs, outputs[rank_]);
  call.writes_each(outputs, inputs[rank_]);
  return submit(call, opts);
}

WorkPtr Backend::all_to_all_single(at::Tensor& output, at::Tensor& input, Sizes& output_splits,
                                   Sizes& input_splits, const c10d::AllToAllOptions& opts) {
  Call call(*this, ANYNPU_ALL_TO_ALL, {OpType::ALLTOALL_BASE, "anynpu:all_to_all"});
  call.begin_step();
  call.reads(input);
  call.writes(output);
  auto& [send, recv] = call.step();
  call.cut_rows(send, input_splits);
  call.cut_rows(recv, output_splits);
  call.check_own_part(send.counts[rank_], recv.counts[rank_]);
  return submit(call, opts);
}

// Always between the hosts. A barrier on the device waits for that first, as NCCL's does.
WorkPtr Backend::barrier(const c10d::BarrierOptions& opts) {
  const bool is_on_device = !opts.device_ids.empty() || (opts.device && !opts.device->is_cpu());
  if (is_on_device && has_device_lane_) device_lane_->synchronize();
  Call call(*this, ANYNPU_BARRIER, {OpType::BARRIER, "anynpu:barrier"});
  call.begin_step();
  return submit(call, opts);
}

// Every rank reports to rank 0, which answers once it has heard from all. Programs look for these
// phrases in the errors, because Gloo has them.
void Backend::monitoredBarrier(const c10d::BarrierOptions& opts, bool wait_all_ranks) {
  const Milliseconds timeout = opts.timeout.count() >= 0 ? bounded(opts.timeout) : timeout_.load();
  const auto deadline = Clock::now() + timeout;
  const int tag = std::numeric_limits<int>::max() - (monitored_barriers_++ % kBarrierTags);
  const auto start = [&](bool is_send, int peer) {
    const at::Tensor token = at::zeros({1}, at::kByte);
    return host_lane_->submit(Envelope{token, is_send, peer, tag, timeout_});
  };
  const auto wait = [](const WorkPtr& work, Clock::time_point until) {
    work->wait(std::max(Milliseconds(1), std::chrono::ceil<Milliseconds>(until - Clock::now())));
  };

  if (rank_ != 0) {
    try {
      start(/*is_send=*/true, 0);
      // Rank 0 may have come later, and it is the one that can tell who is missing.
      wait(start(/*is_send=*/false, 0), deadline + timeout);
      return;
    } catch (const c10::Error& error) {
      C10_THROW_ERROR(
          DistBackendError,
          std::format("Rank {} successfully reached monitoredBarrier, but received errors "
                      "while waiting for send/recv from rank 0, which knows more: {}",
                      rank_, error.what_without_backtrace()));
    }
  }
  TORCH_CHECK_WITH(DistBackendError, timeout.count() > 0 || size_ == 1,
                   "Rank 0 timed out in monitoredBarrier after 0 ms");
  std::vector<int> missing;
  std::string cause;
  for (int peer = 1; peer < size_ && (wait_all_ranks || missing.empty()); ++peer) {
    try {
      wait(start(/*is_send=*/false, peer), deadline);
    } catch (const c10::Error& error) {
      missing.push_back(peer);
      if (cause.empty()) cause = error.what_without_backtrace();
    }
  }
  TORCH_CHECK_WITH(
      DistBackendError, missing.empty(),
      std::format("{} {} failed to pass monitoredBarrier in {} ms: {}",
                  wait_all_ranks ? "Ranks" : "Rank", join(missing), timeout.count(), cause));
  for (int peer = 1; peer < size_; ++peer) start(/*is_send=*/true, peer)->wait();
}

WorkPtr Backend::send(Tensors& tensors, int peer, int tag) {
  check_rank("the destination of a send", peer);
  return post(tensors, /*is_send=*/true, peer, tag);
}

WorkPtr Backend::recv(Tensors& tensors, int peer, int tag) {
  check_rank("the source of a receive", peer);
  return post(tensors, /*is_send=*/false, peer, tag);
}

WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  return post(tensors, /*is_send=*/false, ANYNPU_ANY_SOURCE, tag);
}

WorkPtr Backend::post(const Tensors& tensors, bool is_send, int peer, int tag) {
  try {
    TORCH_CHECK_VALUE(tensors.size() == 1, "a message has ", tensors.size(),
                      " tensors; expected one");
    const at::Tensor& tensor = tensors[0];
    TORCH_CHECK_VALUE(is_plain(tensor), "a message must be a dense tensor");
    TORCH_CHECK_VALUE(is_send || is_writable(tensor),
                      "a receive's elements share memory; clone() it first");
    admit(tensor);
    const Envelope envelope{tensor, is_send, peer, tag, timeout_};
    return issued(lane_for(tensor.device()).submit(envelope));
  } catch (...) {
    // Torch does not end a batch that an exception has left.
    if (is_coalescing()) endCoalescing();
    throw;
  }
}

}  // namespace anynpu::torch_ext
