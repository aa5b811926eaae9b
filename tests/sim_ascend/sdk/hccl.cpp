// HCCL's collectives and messages: libhccl.so.
#include <array>

#include "sim_ascend/sdk/state.h"

namespace sim::cann {
namespace {

struct Item {
  int32_t kind;  // 0 sends, 1 receives
  void* data;
  uint64_t count;
  int32_t type;
  uint32_t peer;
};

using Counts = const uint64_t*;

Type moved_type(int code) {
  constexpr std::array kTypes{Type::kInt8,    Type::kInt16,  Type::kInt32,   Type::kFloat16,
                              Type::kFloat32, Type::kInt64,  Type::kUInt64,  Type::kUInt8,
                              Type::kUInt16,  Type::kUInt32, Type::kFloat64, Type::kBFloat16};
  require(code >= 0 && code < std::ssize(kTypes), "unknown data type", Fault::kUnsupported);
  require(kTypes.at(code) != Type::kBFloat16 || chip() != Chip::k910, "this chip has no bfloat16",
          Fault::kUnsupported);
  return kTypes.at(code);
}

Reduce reduction(int op, Type type) {
  constexpr std::array kOps{Reduce::kSum, Reduce::kProduct, Reduce::kMax, Reduce::kMin};
  require(op >= 0 && op < std::ssize(kOps), "unknown reduction");
  const bool everywhere =
      is_among(type, {Type::kInt8, Type::kInt32, Type::kInt64, Type::kFloat16, Type::kFloat32});
  const bool since_a2 = is_among(type, {Type::kInt16, Type::kBFloat16}) && chip() != Chip::k910 &&
                        kOps.at(op) != Reduce::kProduct;
  const bool on_950 = is_among(type, {Type::kUInt64, Type::kFloat64}) && chip() == Chip::k950;
  if (!everywhere && !since_a2 && !on_950) {
    refuse(Fault::kUnsupported, "this chip has no reduction {} of {}", op, name_of(type));
  }
  return kOps.at(op);
}

void require_addresses(std::initializer_list<const void*> addresses) {
  require(!is_among<const void*>(nullptr, addresses), "a buffer is null", Fault::kNullPointer);
}

// The V collectives.
void require_distinct(const void* send, const void* recv) {
  require_addresses({send, recv});
  require(send != recv, "sendBuf and recvBuf are the same");
}

std::vector<Buffer> parts(const void* base, Counts counts, Counts offsets, Type type, int ranks) {
  require_addresses({counts, offsets});
  std::vector<Buffer> buffers(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    buffers[rank] = device_buffer(static_cast<const char*>(base) + bytes_of(type, offsets[rank]),
                                  bytes_of(type, counts[rank]));
  }
  return buffers;
}

void enqueue_apart(Communicator& comm, Collective collective, Stream& stream) {
  for (const Buffer& from : collective.send) {
    for (const Buffer& to : collective.recv) require(!from.overlaps(to), "send and recv overlap");
  }
  comm.enqueue(std::move(collective), stream);
}

// The frame of a call that queues work. An empty one succeeds without looking further.
template <typename Body>
int queued(std::string_view name, bool is_empty, void* handle, void* stream, const Body& body) {
  return call(name, hccl_code, [&] {
    if (is_empty) return;
    const auto comm = comms().get(handle)->engine;
    require(stream != nullptr, "the stream is null", Fault::kNullPointer);
    current_stream(stream)->communicate(comm, [&](Stream& queue) { body(*comm, queue); });
  });
}

Message message_of(const Item& item) {
  require(item.kind == 0 || item.kind == 1, "an item neither sends nor receives");
  require_addresses({item.data});
  const Type type = moved_type(item.type);
  return {.is_send = item.kind == 0,
          .peer = static_cast<int>(item.peer),
          .type = type,
          .buffer = device_buffer(item.data, bytes_of(type, item.count))};
}

int single_message(std::string_view name, const Item& item, void* handle, void* stream) {
  return queued(name, item.count == 0, handle, stream, [&](Communicator& comm, Stream& queue) {
    require(static_cast<int>(item.peer) != comm.rank(), "the peer is this rank",
            Fault::kUnsupported);
    comm.transfer({message_of(item)}, queue);
  });
}

}  // namespace

extern "C" {

int HcclBroadcast(void* data, uint64_t count, int type, uint32_t root, void* handle, void* stream) {
  return queued("HcclBroadcast", count == 0, handle, stream, [&](auto& comm, auto& queue) {
    comm.broadcast(data, data, count, moved_type(type), root, queue);
  });
}

int HcclAllReduce(void* send, void* recv, uint64_t count, int code, int op, void* handle,
                  void* stream) {
  return queued("HcclAllReduce", count == 0, handle, stream, [&](auto& comm, auto& queue) {
    const Type type = moved_type(code);
    comm.all_reduce(send, recv, count, type, reduction(op, type), queue);
  });
}

int HcclReduce(void* send, void* recv, uint64_t count, int code, int op, uint32_t root,
               void* handle, void* stream) {
  return queued("HcclReduce", count == 0, handle, stream, [&](auto& comm, auto& queue) {
    require_addresses({send, recv});
    const Type type = moved_type(code);
    comm.reduce(send, recv, count, type, reduction(op, type), root, queue);
  });
}

int HcclAllGather(void* send, void* recv, uint64_t count, int type, void* handle, void* stream) {
  return queued("HcclAllGather", count == 0, handle, stream, [&](auto& comm, auto& queue) {
    comm.all_gather(send, recv, count, moved_type(type), queue);
  });
}

int HcclReduceScatter(void* send, void* recv, uint64_t count, int code, int op, void* handle,
                      void* stream) {
  return queued("HcclReduceScatter", count == 0, handle, stream, [&](auto& comm, auto& queue) {
    const Type type = moved_type(code);
    comm.reduce_scatter(send, recv, count, type, reduction(op, type), queue);
  });
}

int HcclScatter(void* send, void* recv, uint64_t count, int type, uint32_t root, void* handle,
                void* stream) {
  return queued("HcclScatter", count == 0, handle, stream, [&](auto& comm, auto& queue) {
    comm.scatter(send, recv, count, moved_type(type), root, queue);
  });
}

int HcclAllGatherV(void* send, uint64_t count, void* recv, Counts counts, Counts offsets, int code,
                   void* handle, void* stream) {
  return queued("HcclAllGatherV", false, handle, stream, [&](auto& comm, auto& queue) {
    require(chip() != Chip::k910, "not on this chip", Fault::kUnsupported);
    require_distinct(send, recv);
    const Type type = moved_type(code);
    enqueue_apart(comm,
                  {.name = "all_gather_v",
                   .type = type,
                   .send = std::vector(comm.size(), device_buffer(send, bytes_of(type, count))),
                   .recv = parts(recv, counts, offsets, type, comm.size())},
                  queue);
  });
}

int HcclReduceScatterV(void* send, Counts counts, Counts offsets, void* recv, uint64_t count,
                       int code, int op, void* handle, void* stream) {
  return queued("HcclReduceScatterV", false, handle, stream, [&](auto& comm, auto& queue) {
    const Type type = moved_type(code);
    const Reduce reduce = reduction(op, type);
    require(chip() != Chip::k910 && (reduce != Reduce::kProduct || chip() == Chip::k950) &&
                !is_among(type, {Type::kUInt64, Type::kFloat64}) &&
                (type != Type::kInt64 || chip() != Chip::kA2),
            "not with this type and reduction on this chip", Fault::kUnsupported);
    require_distinct(send, recv);
    enqueue_apart(comm,
                  {.name = "reduce_scatter_v",
                   .type = type,
                   .reduce = reduce,
                   .send = parts(send, counts, offsets, type, comm.size()),
                   .recv = {device_buffer(recv, bytes_of(type, count))}},
                  queue);
  });
}

int HcclAlltoAllV(const void* send, Counts send_counts, Counts send_offsets, int send_type,
                  const void* recv, Counts recv_counts, Counts recv_offsets, int recv_type,
                  void* handle, void* stream) {
  return queued("HcclAlltoAllV", false, handle, stream, [&](auto& comm, auto& queue) {
    require_distinct(send, recv);
    require(send_type == recv_type, "the two types differ");
    const Type type = moved_type(send_type);
    enqueue_apart(comm,
                  {.name = "all_to_all_v",
                   .type = type,
                   .send = parts(send, send_counts, send_offsets, type, comm.size()),
                   .recv = parts(recv, recv_counts, recv_offsets, type, comm.size())},
                  queue);
  });
}

int HcclSend(void* data, uint64_t count, int type, uint32_t peer, void* handle, void* stream) {
  return single_message("HcclSend", {0, data, count, type, peer}, handle, stream);
}

int HcclRecv(void* data, uint64_t count, int type, uint32_t peer, void* handle, void* stream) {
  return single_message("HcclRecv", {1, data, count, type, peer}, handle, stream);
}

int HcclBatchSendRecv(Item* items, uint32_t count, void* handle, void* stream) {
  return queued("HcclBatchSendRecv", false, handle, stream, [&](auto& comm, auto& queue) {
    require(count > 0, "there are no items");
    std::vector<Message> messages(count);
    std::ranges::transform(std::span(&at(items), count), messages.begin(), message_of);
    std::set<std::pair<bool, int>> seen;
    for (const Message& message : messages) {
      require(seen.emplace(message.is_send, message.peer).second,
              "two sends or two receives of a batch name the same peer");
    }
    comm.transfer(std::move(messages), queue);
  });
}

}  // extern "C"
}  // namespace sim::cann
