// Groups and collectives, on CNCL. Core composes barrier, gather, scatter, all-to-all and the
// uneven forms from what is here.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <future>
#include <numeric>
#include <thread>

#include "anynpu/process.h"
#include "plugins/cambricon/communicator.h"
#include "plugins/cambricon/tables.h"

struct anynpu_comm {
  anynpu::cambricon::Communicator communicator;
  int rank = 0;
  bool has_bfloat16 = false;
  bool propagates_nan = false;
};

namespace anynpu::cambricon {
namespace {

using support::guarded;

constexpr Version kFirstWithInt64{1, 21, 0};
constexpr const char* kIdKey = "cambricon/clique";

// The spare zeros are for a release whose id is longer.
struct PaddedId {
  cnclCliqueId id{};
  std::array<char, 888> spare{};
};

// ---- Collectives ----

std::optional<cnclDataType_t> type_for(const anynpu_comm& comm, anynpu_dtype dtype) {
  const auto when = [](bool offered, cnclDataType_t type) {
    return offered ? std::optional(type) : std::nullopt;
  };
  switch (dtype) {
    case ANYNPU_BOOL:
    case ANYNPU_UINT8:
      return cnclUint8;
    case ANYNPU_INT8:
      return cnclInt8;
    case ANYNPU_UINT16:
      return cnclUint16;
    case ANYNPU_INT16:
      return cnclInt16;
    case ANYNPU_UINT32:
      return cnclUint32;
    case ANYNPU_INT32:
      return cnclInt32;
    case ANYNPU_UINT64:
      return when(neuware().cncl_version >= kFirstWithInt64, cnclUint64);
    case ANYNPU_INT64:
      return when(neuware().cncl_version >= kFirstWithInt64, cnclInt64);
    case ANYNPU_FLOAT16:
      return cnclFloat16;
    case ANYNPU_BFLOAT16:
      return when(comm.has_bfloat16, cnclBfloat16);
    case ANYNPU_FLOAT32:
      return cnclFloat32;
    default:
      return std::nullopt;
  }
}

std::optional<cnclReduceOp_t> op_for(const anynpu_comm& comm, anynpu_dtype dtype,
                                     anynpu_reduce_op reduce) {
  if (dtype == ANYNPU_BOOL) {
    if (reduce == ANYNPU_SUM || reduce == ANYNPU_MAX || reduce == ANYNPU_BOR) return cnclMax;
    if (reduce == ANYNPU_PRODUCT || reduce == ANYNPU_MIN || reduce == ANYNPU_BAND) return cnclMin;
    return std::nullopt;
  }
  if (reduce == ANYNPU_SUM) return cnclSum;
  if (reduce == ANYNPU_PRODUCT) return cnclProd;
  if (!is_integral(dtype) && !comm.propagates_nan) return std::nullopt;
  if (reduce == ANYNPU_MAX) return cnclMax;
  if (reduce == ANYNPU_MIN) return cnclMin;
  return std::nullopt;
}

// CNCL names these types, but Cambricon's own PyTorch backend reduces none of them, and a refusal
// would break the group.
bool is_only_moved(anynpu_dtype dtype) {
  return dtype == ANYNPU_INT16 || dtype == ANYNPU_UINT16 || dtype == ANYNPU_UINT32 ||
         dtype == ANYNPU_UINT64;
}

bool supports(anynpu_comm* comm, anynpu_collective_kind kind, anynpu_dtype dtype,
              anynpu_reduce_op reduce, int32_t uneven) {
  if (uneven != 0 || !type_for(*comm, dtype)) return false;
  if (kind == ANYNPU_BROADCAST || kind == ANYNPU_ALL_GATHER) return true;
  return (kind == ANYNPU_ALL_REDUCE || kind == ANYNPU_REDUCE || kind == ANYNPU_REDUCE_SCATTER) &&
         !is_only_moved(dtype) && op_for(*comm, dtype, reduce);
}

void enqueue(const anynpu_comm& comm, const Collective& collective, cnclComm_t handle,
             cnrtQueue_t queue) {
  const cnclDataType_t type = *type_for(comm, collective.dtype);
  const auto op = [&] { return *op_for(comm, collective.dtype, collective.reduce); };
  const void* send = collective.send != nullptr ? collective.send->data : nullptr;
  void* recv = collective.recv != nullptr ? collective.recv->data : nullptr;
  const size_t count = (collective.send != nullptr ? collective.send : collective.recv)->count;
  if (count == 0) return;  // on every rank
  switch (collective.kind) {
    case ANYNPU_BROADCAST:
      return call(&Cncl::cnclBroadcast, recv, recv, count, type, collective.root, handle, queue);
    case ANYNPU_ALL_REDUCE:
      return call(&Cncl::cnclAllReduce, send, recv, count, type, op(), handle, queue);
    case ANYNPU_REDUCE:
      return call(&Cncl::cnclReduce, send, comm.rank == collective.root ? recv : nullptr, count,
                  type, op(), collective.root, handle, queue);
    case ANYNPU_ALL_GATHER:
      return call(&Cncl::cnclAllGather, send, recv, count, type, handle, queue);
    default:
      return call(&Cncl::cnclReduceScatter, send, recv, count, type, op(), handle, queue);
  }
}

void launch(anynpu_comm* comm, const Collective* collective, const anynpu_call* launch) {
  if (!supports(comm, collective->kind, collective->dtype, collective->reduce, 0)) {
    fail(ANYNPU_UNSUPPORTED, "CNCL has no such collective");
  }
  comm->communicator.use(
      [&](cnclComm_t handle) { enqueue(*comm, *collective, handle, launch->stream); });
}

void transfer(anynpu_comm* comm, const Message* messages, size_t count, const anynpu_call* launch) {
  comm->communicator.use([&](cnclComm_t handle) {
    call(&Cncl::cnclGroupStart);
    try {
      for (const Message& message : std::span(messages, count)) {
        call(message.is_send != 0 ? &Cncl::cnclSend : &Cncl::cnclRecv, message.buffer.data,
             message.buffer.count * size_of(message.dtype), cnclUint8, message.peer, handle,
             launch->stream);
      }
    } catch (const Error&) {
      (void)neuware().cnclGroupEnd();  // an open group would swallow this thread's later calls
      throw;
    }
    call(&Cncl::cnclGroupEnd);
  });
}

// ---- Set-up ----

// A communicator that was never handed out is aborted, since freeing it may wait for peers.
struct Abandon {
  void operator()(anynpu_comm* comm) const {
    comm->communicator.abort(Error(ANYNPU_ABORTED, "the group could not be made"));
    delete comm;
  }
};
using NewComm = std::unique_ptr<anynpu_comm, Abandon>;

struct Members {
  std::vector<int> devices;
  std::vector<int> ranks;
  int size = 0;
  std::optional<PaddedId> id;
};

// cnclInitComms has no timeout and may change the current device, so it gets a thread of its own.
// If it returns too late, its result aborts itself.
std::vector<NewComm> join(Members members, int64_t timeout_ms) {
  std::packaged_task task([members = std::move(members)]() mutable {
    std::vector<cnclComm_t> handles(members.ranks.size());
    call(&Cnrt::cnrtSetDevice, members.devices[0]);
    call(&Cncl::cnclInitComms, handles.data(), static_cast<int>(handles.size()),
         members.devices.data(), members.ranks.data(), members.size,
         members.id ? &members.id->id : nullptr);
    std::vector<NewComm> comms(handles.size());
    for (size_t i = 0; i < handles.size(); ++i) {
      comms[i].reset(new anynpu_comm{{handles[i], members.devices[i]}, members.ranks[i]});
    }
    return comms;
  });
  auto result = task.get_future();
  std::thread(std::move(task)).detach();
  const auto deadline = deadline_after(timeout_ms);
  while (result.wait_for(kPollInterval) == std::future_status::timeout) {
    if (RunningClock::now() < deadline) continue;
    fail(ANYNPU_TIMEOUT, "cnclInitComms timed out after {} ms: not all ranks joined", timeout_ms);
  }
  return result.get();
}

// CNCL does not say what MAX and MIN make of NaN. Each rank holds one, at its own index, so all of
// them reach the same verdict.
bool nan_survives(anynpu_comm& comm, int size, int64_t timeout_ms) {
  std::vector<float> values(2 * static_cast<size_t>(size), 1.0F);
  values[comm.rank] = values[size + comm.rank] = NAN;
  const size_t bytes = values.size() * sizeof(float);
  const DeviceMemory memory(bytes);
  const Queue queue;
  call(&Cnrt::cnrtMemcpy, memory.get(), values.data(), bytes, cnrtMemcpyHostToDev);
  try {
    comm.communicator.use([&](cnclComm_t handle) {
      for (auto* part = static_cast<float*>(memory.get()); const auto op : {cnclMax, cnclMin}) {
        call(&Cncl::cnclAllReduce, part, part, size, cnclFloat32, op, handle, queue.get());
        part += size;
      }
    });
    const auto deadline = deadline_after(timeout_ms);
    for (const Backoff backoff; !is_done(&Cnrt::cnrtQueueQuery, queue.get()); backoff.pause()) {
      comm.communicator.check_health();
      if (RunningClock::now() < deadline) continue;
      fail(ANYNPU_TIMEOUT, "the group's first all_reduce timed out after {} ms", timeout_ms);
    }
    comm.communicator.check_health();
  } catch (const Error& error) {
    comm.communicator.abort(error);
    (void)neuware().cnrtQueueSync(queue.get());  // before the memory goes
    throw;
  }
  call(&Cnrt::cnrtMemcpy, values.data(), memory.get(), bytes, cnrtMemcpyDevToHost);
  return std::ranges::all_of(values, [](float value) { return std::isnan(value); });
}

void examine(anynpu_comm& comm, int device, int size, int64_t timeout_ms) {
  comm.has_bfloat16 = device_attribute(cnrtAttrBF16ComputingSupported, device) != 0;
  comm.propagates_nan = nan_survives(comm, size, timeout_ms);
}

PaddedId share_id(const anynpu_comm_config& config) {
  PaddedId id;
  if (config.rank == 0) {
    try {
      call(&Cncl::cnclGetCliqueId, &id.id);
    } catch (const Error&) {
      support::publish(config.rendezvous, kIdKey, "failed");
      throw;
    }
    support::publish(config.rendezvous, kIdKey, {reinterpret_cast<const char*>(&id), sizeof id});
    return id;
  }
  const std::string bytes = support::look_up(config.rendezvous, kIdKey);
  if (bytes.size() != sizeof id) {
    fail(ANYNPU_PEER_FAILED, "rank {} could not get a clique id from CNCL", config.labels[0]);
  }
  std::memcpy(static_cast<void*>(&id), bytes.data(), sizeof id);
  return id;
}

void create(const anynpu_comm_config* config, anynpu_comm** comm) {
  const int device = current_device();
  auto joined = join(
      {.devices = {device}, .ranks = {config->rank}, .size = config->size, .id = share_id(*config)},
      config->timeout_ms);
  examine(*joined[0], device, config->size, config->timeout_ms);
  *comm = joined[0].release();
}

void create_all(int32_t size, const int32_t* devices, int64_t timeout_ms, anynpu_comm** comms) {
  Members members{
      .devices = {devices, devices + size}, .ranks = std::vector<int>(size), .size = size};
  std::iota(members.ranks.begin(), members.ranks.end(), 0);
  auto joined = join(std::move(members), timeout_ms);
  std::vector<std::future<void>> examinations(size);
  for (int rank = 0; rank < size; ++rank) {
    examinations[rank] = std::async(std::launch::async, [&, rank] {
      try {
        call(&Cnrt::cnrtSetDevice, devices[rank]);
        examine(*joined[rank], devices[rank], size, timeout_ms);
      } catch (const Error& error) {
        for (const NewComm& comm : joined) comm->communicator.abort(error);
        throw;
      }
    });
  }
  for (auto& examination : examinations) examination.get();
  for (int rank = 0; rank < size; ++rank) comms[rank] = joined[rank].release();
}

void destroy(anynpu_comm* comm) { delete comm; }

void abort(anynpu_comm* comm, const char* reason) {
  comm->communicator.abort(Error(ANYNPU_ABORTED, reason));
}

void async_error(anynpu_comm* comm) { comm->communicator.check_health(); }

}  // namespace

const anynpu_comm_table kCommTable{.size = sizeof(anynpu_comm_table),
                                   .create = guarded<create>,
                                   .create_all = guarded<create_all>,
                                   .destroy = guarded<destroy>,
                                   .abort = guarded<abort>,
                                   .async_error = guarded<async_error>,
                                   .supports = support::guarded_query<supports>,
                                   .launch = guarded<launch>,
                                   .transfer = guarded<transfer>};

}  // namespace anynpu::cambricon
