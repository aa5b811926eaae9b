// Makes, breaks and frees communicators.
#include "plugins/cambricon/communicator.h"

#include <cmath>
#include <numeric>

#include "anynpu/bootstrap.h"
#include "plugins/cambricon/tables.h"

namespace anynpu::cambricon {
namespace {

using support::guarded;
using Comms = std::vector<std::unique_ptr<anynpu_comm>>;

// The spare zeros are for a release whose id is longer.
struct PaddedId {
  cnclCliqueId id{};
  std::array<char, 888> spare{};
};

// This process's ranks of a new communicator.
struct Members {
  std::vector<int> devices;
  std::vector<int> ranks;
  int size = 0;
  std::optional<PaddedId> id;
};

// CNCL does not say what MAX and MIN make of NaN. Each rank holds one, at its own index, so all of
// them reach the same verdict.
bool nan_survives(anynpu_comm& comm, int size, int64_t timeout_ms) {
  std::vector<float> values(2 * static_cast<size_t>(size), 1.0F);
  values[comm.rank()] = values[size + comm.rank()] = NAN;
  const size_t bytes = values.size() * sizeof(float);
  const DeviceMemory memory(bytes);
  const Queue queue;
  call(&Cnrt::cnrtMemcpy, memory.get(), values.data(), bytes, cnrtMemcpyHostToDev);
  try {
    comm.use([&](cnclComm_t handle) {
      for (auto* part = static_cast<float*>(memory.get()); const auto op : {cnclMax, cnclMin}) {
        CnclLibrary::all_reduce(part, part, size, cnclFloat32, op, handle, queue.get());
        part += size;
      }
    });
    const auto deadline = deadline_after(timeout_ms);
    for (const Backoff backoff; !is_done(&Cnrt::cnrtQueueQuery, queue.get()); backoff.pause()) {
      comm.check_health();
      if (RunningClock::now() < deadline) continue;
      fail(ANYNPU_TIMEOUT, "the group's first all_reduce timed out after {} ms", timeout_ms);
    }
    comm.check_health();
  } catch (const Error& error) {
    comm.abort(error.what());
    (void)neuware().cnrtQueueSync(queue.get());  // before the memory goes
    throw;
  }
  call(&Cnrt::cnrtMemcpy, values.data(), memory.get(), bytes, cnrtMemcpyDevToHost);
  return std::ranges::all_of(values, [](float value) { return std::isnan(value); });
}

// May change the current device.
Comms join(Members& members, int64_t timeout_ms) {
  std::vector<cnclComm_t> handles(members.ranks.size());
  call(&Cnrt::cnrtSetDevice, members.devices[0]);
  call(&Cncl::cnclInitComms, handles.data(), static_cast<int>(handles.size()),
       members.devices.data(), members.ranks.data(), members.size,
       members.id ? &members.id->id : nullptr);
  Comms comms(handles.size());
  for (size_t i = 0; i < handles.size(); ++i) {
    comms[i] = std::make_unique<anynpu_comm>(handles[i], members.devices[i], members.ranks[i]);
  }
  const auto examine = [&](anynpu_comm* comm) {
    try {
      call(&Cnrt::cnrtSetDevice, comm->device());
      comm->has_bfloat16 = device_attribute(cnrtAttrBF16ComputingSupported, comm->device()) != 0;
      comm->propagates_nan = nan_survives(*comm, members.size, timeout_ms);
    } catch (const Error& error) {
      for (const auto& each : comms) each->abort(error.what());
      throw;
    }
  };
  std::vector<std::future<void>> examinations(comms.size());
  for (size_t i = 0; i < comms.size(); ++i) {
    examinations[i] = std::async(std::launch::async, examine, comms[i].get());
  }
  for (auto& examination : examinations) examination.get();
  return comms;
}

void create_members(Members members, int64_t timeout_ms, anynpu_comm** results) {
  Comms comms = sdk::join_before_deadline(
      "cnclInitComms", timeout_ms,
      [members = std::move(members), timeout_ms]() mutable { return join(members, timeout_ms); });
  for (auto& comm : comms) *results++ = comm.release();
}

void create(const anynpu_comm_config* config, anynpu_comm** comm) {
  const std::string id = sdk::agree(*config, "clique", "", [](const auto& /*offers*/) {
    PaddedId made;
    call(&Cncl::cnclGetCliqueId, &made.id);
    return sdk::to_bytes(made);
  });
  create_members({{current_device()}, {config->rank}, config->size, sdk::from_bytes<PaddedId>(id)},
                 config->timeout_ms, comm);
}

void create_all(int32_t size, const int32_t* devices, int64_t timeout_ms, anynpu_comm** comms) {
  Members members{{devices, devices + size}, std::vector<int>(size), size};
  std::iota(members.ranks.begin(), members.ranks.end(), 0);
  create_members(std::move(members), timeout_ms, comms);
}

using Slots = sdk::NcclLikeSlots<anynpu_comm>;

}  // namespace

void CnclLibrary::check(cnclComm_t handle, int /*device*/) {
  const cnclResult_t state = neuware().cnclGetCommAsyncError(handle);
  if (state != cnclResult_t{} && state != CNCL_RET_ASYNC_IN_PROGRESS) {
    throw error_of("cnclGetCommAsyncError", state);
  }
}

void CnclLibrary::abort(cnclComm_t handle, int device) {
  warn_on_failure([&] { call(&Cnrt::cnrtSetDevice, device); });
  call(&Cncl::cnclAbortComm, handle);
}

const anynpu_comm_table kCommTable{.size = sizeof(anynpu_comm_table),
                                   .create = guarded<create>,
                                   .create_all = guarded<create_all>,
                                   .destroy = guarded<Slots::destroy>,
                                   .abort = guarded<Slots::abort>,
                                   .async_error = guarded<Slots::async_error>,
                                   .supports = support::guarded_query<supports_collective>,
                                   .launch = guarded<launch_collective>,
                                   .transfer = guarded<transfer>};

}  // namespace anynpu::cambricon
