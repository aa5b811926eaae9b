// HCCL's communicators: in libhccl.so in CANN 8, libhcomm.so in CANN 9.
#include <cstring>
#include <set>
#include <thread>

#include "sim_ascend/sdk/state.h"

namespace sim::cann {
namespace {

constexpr size_t kRootInfoBytes = 4108;
constexpr size_t kNameBytes = 128;
constexpr int kRemoteError = 21;

std::atomic<int> deterministic = 0;

// The id lies at the very end, so that a root info that is cut short is noticed.
char* id_in(char* root_info) { return root_info + kRootInfoBytes - Communicator::kIdLength; }

// Ranks must have a device each and one deterministic setting.
void compare_ranks(Communicator& comm) {
  Collective exchange{.name = std::format("set-up with deterministic={}", deterministic.load())};
  const Buffer mine = scratch_buffer(1);
  const Buffer all = scratch_buffer(comm.size());
  *mine.data = static_cast<std::byte>(comm.device());
  for (int rank = 0; rank < comm.size(); ++rank) {
    exchange.send.push_back(mine);
    exchange.recv.push_back(all.part(rank, 1));
  }
  Stream stream(comm.device());
  comm.enqueue(std::move(exchange), stream);
  stream.synchronize();
  require(std::set(all.data, all.data + all.size).size() == all.size,
          "two ranks use the same device");
}

}  // namespace

extern "C" {

const char* HcclGetErrorString(int code) {
  switch (code) {
    case 1:
      return "parameter error";
    case 2:
      return "empty pointer";
    case 3:
      return "memory error";
    case 4:
      return "internal error";
    case 5:
      return "not support feature";
    case 9:
      return "timeout";
    case 15:
      return "call runtime api fail";
    case kRemoteError:
      return "error cqe";
    default:
      return "unknown error";
  }
}

int HcclSetConfig(int key, int32_t value) {
  return call("HcclSetConfig", hccl_code, [&] {
    require(is_among(chip(), {Chip::kA2, Chip::kA3}), "not on this chip", Fault::kUnsupported);
    require(key == 0 && (value == 0 || value == 1), "only the deterministic switch is known");
    deterministic = value;
  });
}

int HcclGetRootInfo(char* root_info) {
  return call("HcclGetRootInfo", hccl_code, [&] {
    required_context();
    std::memset(&at(root_info), 0, kRootInfoBytes);
    Communicator::new_id().copy(id_in(root_info), Communicator::kIdLength);
  });
}

int HcclCommInitRootInfo(uint32_t size, char* root_info, uint32_t rank, void** handle) {
  return call("HcclCommInitRootInfo", hccl_code, [&] {
    const std::string id(id_in(&at(root_info)), Communicator::kIdLength);
    require(id.find('\0') == std::string::npos, "this is no root info");
    auto comm = std::make_shared<Communicator>(id, rank, size, required_context().device);
    compare_ranks(*comm);
    at(handle) = add_comm(std::move(comm));
  });
}

int HcclCommInitAll(uint32_t size, int32_t* devices, void** handles) {
  return call("HcclCommInitAll", hccl_code, [&] {
    required_context();
    for (auto& comm : Communicator::create_all({&at(devices), size})) {
      at(handles++) = add_comm(std::move(comm));
    }
  });
}

int HcclCommDestroy(void* handle) {
  return call("HcclCommDestroy", hccl_code, [&] {
    const auto failure = comms().get(handle)->engine->failure();
    const bool was_aborted = failure && failure->fault() == Fault::kAborted;
    while (was_aborted && number_setting("destroy_blocks", 0) != 0) {
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
    comms().remove(handle);
  });
}

int HcclGetCommName(void* handle, char* name) {
  return call("HcclGetCommName", hccl_code,
              [&] { std::strncpy(&at(name), comms().get(handle)->name.c_str(), kNameBytes); });
}

// Only faults of the link show here.
int HcclGetCommAsyncError(void* handle, int* error) {
  return call("HcclGetCommAsyncError", hccl_code, [&] {
    require(chip() != Chip::k950, "not on this chip", Fault::kUnsupported);
    const auto failure = comms().get(handle)->engine->failure();
    at(error) = failure && failure->fault() == Fault::kPeerLost ? kRemoteError : 0;
  });
}

int HcclBarrier(void* handle, void* stream) {
  return call("HcclBarrier", hccl_code, [&] {
    const auto comm = comms().get(handle)->engine;
    require(stream != nullptr, "the stream is null", Fault::kNullPointer);
    current_stream(stream)->communicate(comm, [&](Stream& queue) { comm->barrier(queue); });
  });
}

}  // extern "C"
}  // namespace sim::cann
