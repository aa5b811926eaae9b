// Turns c10d's many forms of each collective into requests.
#include <ATen/ops/zeros.h>

#include "backend/request_builder.h"

namespace anynpu::torch_ext {

using c10d::OpType;

namespace {

// A monitored barrier's messages have these tags in turn, so that a late one matches no later
// barrier.
constexpr int kBarrierTags = 1 << 16;

void add_all_reduces(RequestBuilder& builder, c10::ArrayRef<at::Tensor> tensors,
                     const c10d::ReduceOp& op) {
  builder.set_reduce(op);
  for (const at::Tensor& tensor : tensors) {
    builder.add_collective();
    builder.reads(tensor);
    builder.writes(tensor);
  }
}

}  // namespace

template <typename CallOptions>
WorkPtr Backend::submit(RequestBuilder& builder, const CallOptions& opts) {
  builder.request.timeout = opts.timeout.count() > 0 ? bounded(opts.timeout) : timeout_.load();
  sequence_.fetch_add(1, std::memory_order_relaxed);
  GroupExecutor& executor = executor_for(builder.device.value_or(c10::kCPU));
  return after_issue(executor.submit(builder.work_name, std::move(builder.request), opts.asyncOp));
}

WorkPtr Backend::after_issue(WorkPtr work) {
  recorder_.attach_by_name(options_->group_name);
  if (work && is_coalescing()) coalesced_.push_back(work);
  return work;
}

void Backend::check_rank(const char* what, int64_t rank) const {
  TORCH_CHECK_VALUE(rank >= 0 && rank < size_, what, " is ", rank, "; expected 0 to ", size_ - 1);
}

WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) {
  RequestBuilder builder(*this, ANYNPU_BROADCAST, {OpType::BROADCAST, "anynpu:broadcast"});
  builder.add_collective();
  builder.set_root(opts.rootRank) ? builder.reads(builder.only(tensors))
                                  : builder.writes(builder.only(tensors));
  return submit(builder, opts);
}

WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  RequestBuilder builder(*this, ANYNPU_ALL_REDUCE, {OpType::ALLREDUCE, "anynpu:all_reduce"});
  add_all_reduces(builder, builder.only(tensors), opts.reduceOp);
  return submit(builder, opts);
}

WorkPtr Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  return allreduce(tensors, opts);
}

WorkPtr Backend::allreduce_coalesced(Tensors& tensors,
                                     const c10d::AllreduceCoalescedOptions& opts) {
  RequestBuilder builder(*this, ANYNPU_ALL_REDUCE,
                         {OpType::ALLREDUCE_COALESCED, "anynpu:all_reduce"});
  add_all_reduces(builder, tensors, opts.reduceOp);
  return submit(builder, opts);
}

WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& opts) {
  RequestBuilder builder(*this, ANYNPU_REDUCE, {OpType::REDUCE, "anynpu:reduce"});
  builder.set_reduce(opts.reduceOp);
  builder.add_collective();
  builder.reads(builder.only(tensors));
  if (builder.set_root(opts.rootRank)) builder.writes(tensors[0]);
  return submit(builder, opts);
}

WorkPtr Backend::allgather(TensorLists& outputs, Tensors& inputs,
                           const c10d::AllgatherOptions& opts) {
  RequestBuilder builder(*this, ANYNPU_ALL_GATHER, {OpType::ALLGATHER, "anynpu:all_gather"});
  builder.add_collective();
  builder.reads(builder.only(inputs));
  builder.writes_each(builder.only(outputs), inputs[0]);
  return submit(builder, opts);
}

// outputs[r][i] gets rank r's inputs[i].
WorkPtr Backend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                     const c10d::AllgatherOptions& opts) {
  RequestBuilder builder(*this, ANYNPU_ALL_GATHER,
                         {OpType::ALLGATHER_COALESCED, "anynpu:all_gather"});
  for (const Tensors& list : outputs) builder.check_pairs(list.size(), inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    Tensors parts;
    for (const Tensors& list : outputs) parts.push_back(list[i]);
    builder.add_collective();
    builder.reads(inputs[i]);
    builder.writes_each(parts, inputs[i]);
  }
  return submit(builder, opts);
}

WorkPtr Backend::all_gather_single(at::Tensor& output, at::Tensor& input,
                                   const c10d::AllgatherOptions& opts) {
  RequestBuilder builder(*this, ANYNPU_ALL_GATHER, {OpType::_ALLGATHER_BASE, "anynpu:all_gather"});
  builder.add_collective();
  builder.gathers(output, input);
  return submit(builder, opts);
}

WorkPtr Backend::all_gather_single_coalesced(Tensors& outputs, Tensors& inputs,
                                             const c10d::AllgatherOptions& opts) {
  RequestBuilder builder(*this, ANYNPU_ALL_GATHER, {OpType::COALESCED, "anynpu:all_gather"});
  builder.check_pairs(outputs.size(), inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    builder.add_collective();
    builder.gathers(outputs[i], inputs[i]);
  }
  return submit(builder, opts);
}

WorkPtr Backend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                const c10d::ReduceScatterOptions& opts) {
  RequestBuilder builder(*this, ANYNPU_REDUCE_SCATTER,
                         {OpType::REDUCE_SCATTER, "anynpu:reduce_scatter"});
  builder.set_reduce(opts.reduceOp);
  builder.add_collective();
  builder.writes(builder.only(outputs));
  builder.reads_each(builder.only(inputs), outputs[0]);
  return submit(builder, opts);
}

WorkPtr Backend::reduce_scatter_single(at::Tensor& output, at::Tensor& input,
                                       const c10d::ReduceScatterOptions& opts) {
  RequestBuilder builder(*this, ANYNPU_REDUCE_SCATTER,
                         {OpType::_REDUCE_SCATTER_BASE, "anynpu:reduce_scatter"});
  builder.set_reduce(opts.reduceOp);
  builder.add_collective();
  builder.scatters(output, input);
  return submit(builder, opts);
}

WorkPtr Backend::reduce_scatter_single_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::ReduceScatterOptions& opts) {
  RequestBuilder builder(*this, ANYNPU_REDUCE_SCATTER,
                         {OpType::REDUCE_SCATTER_TENSOR_COALESCED, "anynpu:reduce_scatter"});
  builder.set_reduce(opts.reduceOp);
  builder.check_pairs(outputs.size(), inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    builder.add_collective();
    builder.scatters(outputs[i], inputs[i]);
  }
  return submit(builder, opts);
}

WorkPtr Backend::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) {
  RequestBuilder builder(*this, ANYNPU_GATHER, {OpType::GATHER, "anynpu:gather"});
  builder.add_collective();
  builder.reads(builder.only(inputs));
  if (builder.set_root(opts.rootRank)) builder.writes_each(builder.only(outputs), inputs[0]);
  return submit(builder, opts);
}

WorkPtr Backend::gather_single(at::Tensor& output, at::Tensor& input,
                               const c10d::GatherOptions& opts) {
  RequestBuilder builder(*this, ANYNPU_GATHER, {OpType::GATHER, "anynpu:gather"});
  builder.add_collective();
  builder.set_root(opts.rootRank) ? builder.gathers(output, input) : builder.reads(input);
  return submit(builder, opts);
}

WorkPtr Backend::scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& opts) {
  RequestBuilder builder(*this, ANYNPU_SCATTER, {OpType::SCATTER, "anynpu:scatter"});
  builder.add_collective();
  builder.writes(builder.only(outputs));
  if (builder.set_root(opts.rootRank)) builder.reads_each(builder.only(inputs), outputs[0]);
  return submit(builder, opts);
}

WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) {
  RequestBuilder builder(*this, ANYNPU_ALL_TO_ALL, {OpType::ALLTOALL, "anynpu:all_to_all"});
  builder.check_list(outputs.size());
  builder.add_collective();
  builder.reads_each(inputs, outputs[rank_]);
  builder.writes_each(outputs, inputs[rank_]);
  return submit(builder, opts);
}

WorkPtr Backend::all_to_all_single(at::Tensor& output, at::Tensor& input, Sizes& output_splits,
                                   Sizes& input_splits, const c10d::AllToAllOptions& opts) {
  RequestBuilder builder(*this, ANYNPU_ALL_TO_ALL, {OpType::ALLTOALL_BASE, "anynpu:all_to_all"});
  builder.add_collective();
  builder.reads(input);
  builder.writes(output);
  auto& [send, recv] = builder.current();
  builder.cut_rows(send, input_splits);
  builder.cut_rows(recv, output_splits);
  builder.check_own_part(send.counts[rank_], recv.counts[rank_]);
  return submit(builder, opts);
}

// The barrier runs between the hosts. A barrier on the device first waits for the device, as NCCL's
// does.
WorkPtr Backend::barrier(const c10d::BarrierOptions& opts) {
  const bool is_on_device = !opts.device_ids.empty() || (opts.device && !opts.device->is_cpu());
  if (is_on_device && has_device_executor_) device_executor_->synchronize();
  RequestBuilder builder(*this, ANYNPU_BARRIER, {OpType::BARRIER, "anynpu:barrier"});
  builder.add_collective();
  return submit(builder, opts);
}

// Every rank reports to rank 0, which answers once it has heard from all. Programs look for these
// phrases in the errors, because Gloo has them.
void Backend::monitoredBarrier(const c10d::BarrierOptions& opts, bool wait_all_ranks) {
  const Milliseconds timeout = opts.timeout.count() >= 0 ? bounded(opts.timeout) : timeout_.load();
  const auto deadline = Clock::now() + timeout;
  const int tag = std::numeric_limits<int>::max() - (monitored_barriers_++ % kBarrierTags);
  const auto start = [&](bool is_send, int peer) {
    const at::Tensor token = at::zeros({1}, at::kByte);
    return host_executor_->submit(MessageRequest{token, is_send, peer, tag, timeout_});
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
    check_plain_memory(tensor);
    const MessageRequest request{tensor, is_send, peer, tag, timeout_};
    return after_issue(executor_for(tensor.device()).submit(request));
  } catch (...) {
    // Torch does not end a batch that an exception has left.
    if (is_coalescing()) endCoalescing();
    throw;
  }
}

}  // namespace anynpu::torch_ext
