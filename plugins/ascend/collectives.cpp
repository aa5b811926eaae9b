// Collectives and messages on HCCL.
#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "anynpu/plugin_support.h"
#include "plugins/ascend/communicator.h"

namespace anynpu::ascend {
namespace {

std::optional<HcclDataType> hccl_type(anynpu_dtype dtype) {
  switch (dtype) {
    case ANYNPU_UINT8:
      return HCCL_DATA_TYPE_UINT8;
    case ANYNPU_INT8:
      return HCCL_DATA_TYPE_INT8;
    case ANYNPU_UINT16:
      return HCCL_DATA_TYPE_UINT16;
    case ANYNPU_INT16:
      return HCCL_DATA_TYPE_INT16;
    case ANYNPU_UINT32:
      return HCCL_DATA_TYPE_UINT32;
    case ANYNPU_INT32:
      return HCCL_DATA_TYPE_INT32;
    case ANYNPU_UINT64:
      return HCCL_DATA_TYPE_UINT64;
    case ANYNPU_INT64:
      return HCCL_DATA_TYPE_INT64;
    case ANYNPU_FLOAT16:
      return HCCL_DATA_TYPE_FP16;
    case ANYNPU_FLOAT32:
      return HCCL_DATA_TYPE_FP32;
    case ANYNPU_FLOAT64:
      return HCCL_DATA_TYPE_FP64;
    case ANYNPU_BFLOAT16:
      return cann().chip.bfloat16 ? std::optional(HCCL_DATA_TYPE_BFP16) : std::nullopt;
    default:
      return std::nullopt;
  }
}

std::optional<HcclReduceOp> hccl_op(anynpu_reduce_op reduce) {
  switch (reduce) {
    case ANYNPU_SUM:
      return HCCL_REDUCE_SUM;
    case ANYNPU_PRODUCT:
      return HCCL_REDUCE_PROD;
    case ANYNPU_MIN:
      return HCCL_REDUCE_MIN;
    case ANYNPU_MAX:
      return HCCL_REDUCE_MAX;
    default:
      return std::nullopt;
  }
}

bool can_reduce(anynpu_dtype dtype, anynpu_reduce_op reduce) {
  if (!hccl_op(reduce)) return false;
  // HCCL does not promise that a NaN on one rank reaches the result.
  if (is_float(dtype) && (reduce == ANYNPU_MIN || reduce == ANYNPU_MAX)) return false;
  switch (dtype) {
    case ANYNPU_INT8:
    case ANYNPU_INT32:
    case ANYNPU_INT64:
    case ANYNPU_FLOAT16:
    case ANYNPU_FLOAT32:
      return true;
    case ANYNPU_INT16:
      return cann().chip.reduces_int16 && reduce != ANYNPU_PRODUCT;
    case ANYNPU_BFLOAT16:
      return reduce != ANYNPU_PRODUCT;
    case ANYNPU_UINT64:
    case ANYNPU_FLOAT64:
      return cann().chip.reduces_float64;
    default:
      return false;
  }
}

bool can_reduce_uneven(anynpu_dtype dtype, anynpu_reduce_op reduce) {
  const Chip& chip = cann().chip;
  if (size_of(dtype) == 8 && !(dtype == ANYNPU_INT64 && chip.uneven_int64)) return false;
  return reduce != ANYNPU_PRODUCT || chip.uneven_product;
}

// One span per rank, back to back, as HCCL's V collectives describe them.
struct Parts {
  Parts(const Span* spans, int32_t ranks) {
    for (const Span& span : std::span(spans, ranks)) {
      if (all.count == 0) all.data = span.data;  // empty parts may have no address
      counts.push_back(span.count);
      offsets.push_back(all.count);
      all.count += span.count;
    }
  }

  [[nodiscard]] bool is_even() const {
    return std::ranges::count(counts, counts.front()) == std::ssize(counts);
  }

  Span all{};
  std::vector<uint64_t> counts;
  std::vector<uint64_t> offsets;
};

class HcclLaunch {
 public:
  HcclLaunch(anynpu_comm& comm, const Collective& collective, const anynpu_call& call)
      : comm_(comm), request_(collective), call_(call) {}

  void run() const {
    const Span* send = request_.send;
    const Span* recv = request_.recv;
    switch (request_.kind) {
      case ANYNPU_BARRIER:
        return queue(hccl_.HcclBarrier);
      case ANYNPU_REDUCE:
        return reduce(*send);
      case ANYNPU_ALL_GATHER:
        return all_gather(*send, Parts(recv, comm_.size));
      case ANYNPU_REDUCE_SCATTER:
        return reduce_scatter(Parts(send, comm_.size), *recv);
      case ANYNPU_ALL_TO_ALL:
        return all_to_all(Parts(send, comm_.size), Parts(recv, comm_.size));
      default:
        return launch_even(request_);
    }
  }

 private:
  void launch_even(const Collective& collective) const {
    comm_.launch(collective, type(), op(), call_);
  }

  // HCCL wants an output on every rank.
  void reduce(const Span& send) const {
    Collective collective = request_;
    const Span output = comm_.rank() == request_.root ? *request_.recv : Span{scratch(send.count)};
    collective.recv = &output;
    launch_even(collective);
  }

  void all_gather(const Span& send, const Parts& recv) const {
    if (recv.is_even()) return launch_even(request_);
    // The V collectives don't work in place.
    void* source = overlap(send, recv.all) ? scratch(send.count) : address(send);
    if (overlap(send, recv.all)) copy(send.data, source, send.count);
    queue(hccl_.HcclAllGatherV, source, send.count, recv.all.data, recv.counts.data(),
          recv.offsets.data(), type());
  }

  void reduce_scatter(const Parts& send, const Span& recv) const {
    if (send.is_even()) return launch_even(request_);
    void* target = overlap(recv, send.all) ? scratch(recv.count) : address(recv);
    queue(hccl_.HcclReduceScatterV, send.all.data, send.counts.data(), send.offsets.data(), target,
          recv.count, type(), op());
    if (overlap(recv, send.all)) copy(target, recv.data, recv.count);
  }

  // Always the V form: a rank can't see whether the other ranks' parts are even.
  void all_to_all(const Parts& send, const Parts& recv) const {
    queue(hccl_.HcclAlltoAllV, address(send.all), send.counts.data(), send.offsets.data(), type(),
          address(recv.all), recv.counts.data(), recv.offsets.data(), type());
  }

  template <typename Function, typename... Args>
  void queue(const Function& function, Args... args) const {
    comm_.use([&](HcclComm handle) { call_hccl(function, args..., handle, call_.stream); });
  }

  void copy(const void* from, void* to, size_t count) const {
    call_acl(cann().acl.aclrtMemcpyAsync, to, bytes(count), from, bytes(count),
             ACL_MEMCPY_DEVICE_TO_DEVICE, call_.stream);
  }

  // HCCL refuses null and equal addresses even where there is nothing to move.
  [[nodiscard]] void* address(const Span& span) const {
    return span.count != 0 ? span.data : scratch(0);
  }
  [[nodiscard]] void* scratch(size_t count) const {
    return support::workspace(call_, bytes(std::max<size_t>(count, 1)));
  }
  [[nodiscard]] bool overlap(const Span& part, const Span& whole) const {
    const auto offset =
        reinterpret_cast<uintptr_t>(part.data) - reinterpret_cast<uintptr_t>(whole.data);
    return part.count != 0 && offset < bytes(whole.count);
  }

  [[nodiscard]] size_t bytes(size_t count) const { return count * size_of(request_.dtype); }
  [[nodiscard]] HcclDataType type() const { return hccl_type(request_.dtype).value(); }
  [[nodiscard]] HcclReduceOp op() const {
    return hccl_op(request_.reduce).value_or(HCCL_REDUCE_SUM);
  }

  const Hccl& hccl_ = cann().hccl;
  anynpu_comm& comm_;
  const Collective& request_;
  const anynpu_call& call_;
};

}  // namespace

bool supports_collective(anynpu_comm* comm, anynpu_collective_kind kind, anynpu_dtype dtype,
                         anynpu_reduce_op reduce, int32_t uneven) {
  if (kind == ANYNPU_BARRIER) return true;
  if (!hccl_type(dtype)) return false;
  const Chip& chip = cann().chip;
  const bool has_uneven =
      chip.uneven && comm->agreed.uneven && (comm->agreed.one_host || chip.uneven_across_hosts);
  switch (kind) {
    case ANYNPU_BROADCAST:
      return true;
    case ANYNPU_ALL_TO_ALL:
      return chip.all_to_all;
    case ANYNPU_ALL_GATHER:
      return uneven == 0 || has_uneven;
    case ANYNPU_ALL_REDUCE:
    case ANYNPU_REDUCE:
      return can_reduce(dtype, reduce);
    case ANYNPU_REDUCE_SCATTER:
      return can_reduce(dtype, reduce) &&
             (uneven == 0 || (has_uneven && can_reduce_uneven(dtype, reduce)));
    default:
      return false;
  }
}

void launch_collective(anynpu_comm* comm, const Collective* collective, const anynpu_call* call) {
  if (!supports_collective(comm, collective->kind, collective->dtype, collective->reduce, 0)) {
    fail(ANYNPU_UNSUPPORTED, "HCCL has no {} of {} with {} on {}", name_of(collective->kind),
         name_of(collective->dtype), name_of(collective->reduce), cann().soc);
  }
  HcclLaunch(*comm, *collective, *call).run();
}

void transfer(anynpu_comm* comm, const Message* messages, size_t count, const anynpu_call* call) {
  if (count == 0) return;
  std::vector<HcclSendRecvItem> items;
  items.reserve(count);
  for (const Message& message : std::span(messages, count)) {
    items.push_back({.sendRecvType = message.is_send != 0 ? HCCL_SEND : HCCL_RECV,
                     .buf = message.buffer.data,
                     .count = message.buffer.count * size_of(message.dtype),
                     .dataType = HCCL_DATA_TYPE_UINT8,
                     .remoteRank = static_cast<uint32_t>(message.peer)});
  }
  // Also for a single message, which the peer may have put in a batch.
  comm->use([&](HcclComm handle) {
    call_hccl(cann().hccl.HcclBatchSendRecv, items.data(), count, handle, call->stream);
  });
}

}  // namespace anynpu::ascend
