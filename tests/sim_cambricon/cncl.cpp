// libcncl.so
#include <algorithm>
#include <array>
#include <future>
#include <map>
#include <set>

#include "sim_cambricon/neuware.h"
#include "sim_engine/communicator.h"

namespace {

using sim::at;
using sim::Fault;
using sim::require;
using sim::Type;

enum Code : int {
  kSuccess = 0,
  kInternal = 1,
  kRuntime = 3,
  kInProgress = 6,
  kArguments = 7,
  kUnsupported = 0x11,
  kAsyncError = 0x16,
  kNullPointer = 0x21,
  kInitFailed = 0x51,
  kNotInitialised = 0x61,
  kReinitialised = 0x71,
};

struct CliqueId {
  std::array<char, 128> data;
  uint64_t hash;
};
static_assert(sizeof(CliqueId) == 136);

// The messages of the group that this thread has open, by communicator and queue.
struct OpenGroup {
  ~OpenGroup() {
    if (depth != 0) sim::flag("a thread ended inside a CNCL group");
  }

  int depth = 0;
  std::map<std::pair<void*, void*>, std::vector<sim::Message>> messages;
};

auto& communicators = *new sim::Handles<sim::Communicator>("communicator");
thread_local OpenGroup group;

int code_of(Fault fault) {
  switch (fault) {
    case Fault::kNullPointer:
      return kNullPointer;
    case Fault::kBadHandle:
      return kNotInitialised;
    case Fault::kUnsupported:
      return kUnsupported;
    case Fault::kWrongDevice:
      return kRuntime;
    case Fault::kTimeout:
    case Fault::kMismatch:
    case Fault::kPeerLost:
      return kInitFailed;
    case Fault::kExecution:
      return kInternal;
    default:
      return kArguments;
  }
}

template <typename Body>
int api(std::string_view name, const Body& body) {
  neuware::device();
  return sim::call(name, code_of, body);
}

bool has_int64() { return sim::number_setting("cncl_int64", neuware::toolkit() - 3) != 0; }

Type type_of(int code) {
  static const auto& types = *new std::map<int, Type>{
      {0x10, Type::kFloat16}, {0x11, Type::kBFloat16}, {0x12, Type::kFloat32}, {0x20, Type::kInt8},
      {0x21, Type::kInt16},   {0x22, Type::kInt32},    {0x23, Type::kInt64},   {0x30, Type::kUInt8},
      {0x31, Type::kUInt16},  {0x32, Type::kUInt32},   {0x33, Type::kUInt64}};
  require(types.contains(code), "unknown data type");
  const Type type = types.at(code);
  require(sim::bytes_of(type) < 8 || has_int64(), "no 64-bit integers", Fault::kUnsupported);
  require(type != Type::kBFloat16 || neuware::chip().bfloat16_and_tf32, "no bfloat16 on this chip",
          Fault::kUnsupported);
  return type;
}

// No public caller reduces the other integers.
Type reducible_type_of(int code) {
  const Type type = type_of(code);
  require(type != Type::kInt16 && type != Type::kUInt16 && type != Type::kUInt32 &&
              type != Type::kUInt64,
          "no reduction in this type", Fault::kUnsupported);
  return type;
}

sim::Reduce op_of(int code) {
  using enum sim::Reduce;
  require(code >= 0 && code < 4, "unknown reduce op");
  return std::array{kSum, kProduct, kMax, kMin}.at(code);
}

uint64_t hash_of(const CliqueId& id) {
  return std::hash<std::string_view>()({id.data.data(), id.data.size()});
}

// Whether this process sees the id for the first time.
bool claim(const std::string& id) {
  static std::mutex mutex;
  static auto& used = *new std::set<std::string>;
  const std::scoped_lock lock(mutex);
  return used.insert(id).second;
}

template <typename Body>
int collective(std::string_view name, size_t count, void* comm, void* queue, const Body& body) {
  return api(name, [&] {
    require(count > 0, "a count is 0");
    require(group.depth == 0, "a collective inside a group of messages", Fault::kUnsupported);
    body(*communicators.get(comm), *neuware::queue_of(queue));
  });
}

void flush_messages() {
  for (auto& [place, messages] : std::exchange(group.messages, {})) {
    communicators.get(place.first)->transfer(std::move(messages), *neuware::queue_of(place.second));
  }
}

int message(std::string_view name, bool is_send, void* data, size_t count, int type, int peer,
            void* comm, void* queue) {
  return api(name, [&] {
    require(count > 0, "a count is 0");
    const sim::Buffer buffer = sim::device_buffer(data, sim::bytes_of(type_of(type), count));
    group.messages[{comm, queue}].push_back({is_send, peer, type_of(type), buffer});
    if (group.depth == 0) flush_messages();
  });
}

}  // namespace

extern "C" {

int cnclGetLibVersion(int* major, int* minor, int* patch) {
  return api(__func__,
             [&] { neuware::write_version(major, minor, patch, 1, has_int64() ? 25 : 18); });
}

const char* cnclGetErrorStr(int code) {
  switch (code) {
    case kSuccess:
      return "no error";
    case kInternal:
      return "internal error";
    case kRuntime:
      return "a runtime call failed";
    case kInProgress:
      return "in progress";
    case kArguments:
      return "illegal argument";
    case kUnsupported:
      return "unsupported";
    case kAsyncError:
      return "asynchronous error";
    case kNullPointer:
      return "null pointer";
    case kInitFailed:
      return "initialisation failed";
    case kNotInitialised:
      return "the communicator is not initialised";
    case kReinitialised:
      return "already initialised";
    default:
      return "unknown error";
  }
}

int cnclGetCliqueId(CliqueId* id) {
  return api(__func__, [&] {
    at(id).data.fill('.');
    std::ranges::copy(sim::Communicator::new_id(), id->data.begin());
    id->hash = hash_of(*id);
  });
}

int cnclInitComms(void** comms, int count, const int* devices, const int* ranks, int size,
                  const CliqueId* id) {
  return api(__func__, [&]() -> int {
    require(comms != nullptr && devices != nullptr && ranks != nullptr, "an array is null",
            Fault::kNullPointer);
    require(count > 0 && count <= size, "the number of communicators is out of range");
    require(id != nullptr || count == size, "ranks in other processes need a clique id");
    require(id == nullptr || id->hash == hash_of(*id), "the clique id is incomplete");
    require(std::ssize(std::set(ranks, ranks + count)) == count, "a rank is listed twice");
    for (int i = 0; i < count; ++i) {
      require(ranks[i] >= 0 && ranks[i] < size, "a rank is out of range");
      sim::set_device(devices[i]);  // and the last one stays current
    }
    const std::string name = id != nullptr
                                 ? std::string(id->data.data(), sim::Communicator::kIdLength)
                                 : sim::Communicator::new_id();
    if (!claim(name)) return kReinitialised;
    std::vector<std::future<std::shared_ptr<sim::Communicator>>> joining(count);
    for (int i = 0; i < count; ++i) {
      joining[i] = std::async(std::launch::async, [&, i] {
        return std::make_shared<sim::Communicator>(name, ranks[i], size, devices[i]);
      });
    }
    for (int i = 0; i < count; ++i) comms[i] = communicators.add(joining[i].get());
    return kSuccess;
  });
}

int cnclFreeComm(void* comm) {
  return api(__func__, [&] {
    communicators.get(comm)->mark().wait();
    communicators.remove(comm);
  });
}

int cnclAbortComm(void* comm) {
  return api(__func__, [&] { communicators.remove(comm)->abort(); });
}

int cnclGetCommAsyncError(void* comm) {
  return api(__func__, [&]() -> int {
    const auto communicator = communicators.get(comm);
    const bool idle = communicator->mark().reached();
    const auto failure = communicator->failure();
    if (!failure) return idle ? kSuccess : kInProgress;
    sim::report("cnclGetCommAsyncError", *failure);
    return kAsyncError;
  });
}

int cnclBroadcast(const void* send, void* recv, size_t count, int type, int root, void* comm,
                  void* queue) {
  return collective(__func__, count, comm, queue, [&](auto& communicator, auto& stream) {
    communicator.broadcast(send, recv, count, type_of(type), root, stream);
  });
}

int cnclAllReduce(const void* send, void* recv, size_t count, int type, int op, void* comm,
                  void* queue) {
  return collective(__func__, count, comm, queue, [&](auto& communicator, auto& stream) {
    communicator.all_reduce(send, recv, count, reducible_type_of(type), op_of(op), stream);
  });
}

int cnclReduce(const void* send, void* recv, size_t count, int type, int op, int root, void* comm,
               void* queue) {
  return collective(__func__, count, comm, queue, [&](auto& communicator, auto& stream) {
    communicator.reduce(send, recv, count, reducible_type_of(type), op_of(op), root, stream);
  });
}

int cnclAllGather(const void* send, void* recv, size_t count, int type, void* comm, void* queue) {
  return collective(__func__, count, comm, queue, [&](auto& communicator, auto& stream) {
    communicator.all_gather(send, recv, count, type_of(type), stream);
  });
}

int cnclReduceScatter(const void* send, void* recv, size_t count, int type, int op, void* comm,
                      void* queue) {
  return collective(__func__, count, comm, queue, [&](auto& communicator, auto& stream) {
    communicator.reduce_scatter(send, recv, count, reducible_type_of(type), op_of(op), stream);
  });
}

int cnclAlltoAll(const void* send, void* recv, size_t count, int type, void* comm, void* queue) {
  return collective(__func__, count, comm, queue, [&](auto& communicator, auto& stream) {
    communicator.all_to_all(send, recv, count, type_of(type), stream);
  });
}

int cnclSend(void* data, size_t count, int type, int peer, void* comm, void* queue) {
  return message(__func__, true, data, count, type, peer, comm, queue);
}

int cnclRecv(void* data, size_t count, int type, int peer, void* comm, void* queue) {
  return message(__func__, false, data, count, type, peer, comm, queue);
}

int cnclGroupStart() {
  return api(__func__, [] { ++group.depth; });
}

// Even a failing end closes the group.
int cnclGroupEnd() {
  const bool was_open = group.depth > 0;
  if (was_open) --group.depth;
  const int code = api(__func__, [&] {
    require(was_open, "no group is open");
    if (group.depth == 0) flush_messages();
  });
  if (group.depth == 0) group.messages.clear();
  return code;
}

}  // extern "C"
