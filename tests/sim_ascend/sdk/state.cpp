#include "sim_ascend/sdk/state.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>

namespace sim::cann {
namespace {

struct Registry {
  std::mutex mutex;
  std::vector<std::weak_ptr<AclStream>> streams;
  std::map<const Context*, std::shared_ptr<AclStream>> default_streams;
  std::map<std::string, std::weak_ptr<Comm>> comms;
  std::string dump_folder;
  int dumped = 0;
};

Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

}  // namespace

std::atomic<int> init_count = 0;

std::string soc_name() {
  const std::string name = text_setting("chip", "A2");
  if (name == "910") return "Ascend910B";
  if (name == "A2") return "Ascend910B3";
  if (name == "A3") return "Ascend910_9391";
  return name == "950" ? "Ascend950PR_9599" : name;
}

Chip chip() {
  const std::string name = text_setting("chip", "A2");
  if (name == "A2") return Chip::kA2;
  if (name == "A3") return Chip::kA3;
  return name == "950" ? Chip::k950 : Chip::k910;
}

int runtime_code(Fault fault) {
  switch (fault) {
    case Fault::kNullPointer:
      return 100000;
    case Fault::kNoSuchDevice:
      return 107001;
    case Fault::kNoCurrentDevice:
      return 107002;
    case Fault::kWrongDevice:
      return 107003;
    case Fault::kAborted:
      return 107023;
    case Fault::kUnsupported:
      return 207000;
    case Fault::kOutOfMemory:
      return 207001;
    case Fault::kMismatch:
    case Fault::kExecution:
      return 507015;
    case Fault::kTimeout:
    case Fault::kPeerLost:
      return 507048;  // a task timed out on the device
    default:
      return 107000;
  }
}

int hccl_code(Fault fault) {
  switch (fault) {
    case Fault::kNullPointer:
      return 2;
    case Fault::kOutOfMemory:
      return 3;
    case Fault::kUnsupported:
      return 5;
    case Fault::kTimeout:
      return 9;
    case Fault::kNoCurrentDevice:
    case Fault::kWrongDevice:
      return 15;
    case Fault::kPeerLost:
      return 21;
    default:
      return 1;
  }
}

Context*& current_context() {
  thread_local Context* context = nullptr;
  return context;
}

void bind_context(Context* context) {
  current_context() = context;
  set_device(context->device);
}

Context& required_context() {
  require(current_context() != nullptr, "the thread has no context", Fault::kNoCurrentDevice);
  return *current_context();
}

Mark AclStream::enqueue(std::function<void()> work, Cost cost) {
  return queue.enqueue(
      [work = std::move(work), aborts = aborts, before = aborts->load()] {
        if (*aborts == before) work();
      },
      cost);
}

void AclStream::communicate(const std::shared_ptr<Communicator>& comm,
                            const std::function<void(Stream&)>& submit) {
  submit(queue);
  const std::scoped_lock lock(mutex_);
  std::erase_if(collectives_, [&](const auto& older) {
    return older.first.expired() || older.first.lock() == comm;
  });
  collectives_.emplace_back(comm, queue.mark());
}

void AclStream::abort() {
  const std::scoped_lock lock(mutex_);
  ++*aborts;
  for (const auto& [weak, mark] : collectives_) {
    if (const auto comm = weak.lock(); comm && !mark.reached()) comm->abort();
  }
}

Handles<AclStream>& streams() {
  static auto* const instance = new Handles<AclStream>("stream");
  return *instance;
}

std::shared_ptr<AclStream> new_stream() {
  auto stream = std::make_shared<AclStream>(&required_context());
  const std::scoped_lock lock(registry().mutex);
  std::erase_if(registry().streams, [](const auto& weak) { return weak.expired(); });
  registry().streams.push_back(stream);
  return stream;
}

std::shared_ptr<AclStream> any_stream(void* handle) {
  if (handle != nullptr) return streams().get(handle);
  auto fresh = new_stream();
  const std::scoped_lock lock(registry().mutex);
  return registry().default_streams.try_emplace(current_context(), fresh).first->second;
}

std::shared_ptr<AclStream> current_stream(void* handle) {
  auto stream = any_stream(handle);
  require(stream->context == &required_context(), "the stream belongs to another context",
          Fault::kWrongDevice);
  return stream;
}

std::vector<std::shared_ptr<AclStream>> streams_of(int device) {
  const std::scoped_lock lock(registry().mutex);
  std::vector<std::shared_ptr<AclStream>> found;
  for (const auto& weak : registry().streams) {
    auto stream = weak.lock();
    if (stream && stream->context->device == device) found.push_back(std::move(stream));
  }
  return found;
}

Handles<Comm>& comms() {
  static auto* const instance = new Handles<Comm>("communicator");
  return *instance;
}

void* add_comm(std::shared_ptr<Communicator> engine) {
  auto comm = std::make_shared<Comm>(std::move(engine), "group_" + Communicator::new_id());
  const std::scoped_lock lock(registry().mutex);
  registry().comms[comm->name] = comm;
  return comms().add(std::move(comm));
}

std::shared_ptr<Comm> comm_named(const char* name) {
  const std::scoped_lock lock(registry().mutex);
  auto comm = registry().comms[&at(name)].lock();
  if (!comm) refuse(Fault::kInvalidArgument, "no communicator is named '{}'", name);
  return comm;
}

std::string set_dump_folder(const std::string& folder) {
  const std::scoped_lock lock(registry().mutex);
  return std::exchange(registry().dump_folder, folder);
}

void dump_arguments(const std::string& op) {
  const std::scoped_lock lock(registry().mutex);
  if (registry().dump_folder.empty()) return;
  std::error_code ignored;
  std::filesystem::create_directories(registry().dump_folder, ignored);
  std::ofstream(
      std::format("{}/{}_{}_{}.json", registry().dump_folder, op, getpid(), registry().dumped++))
      << std::format(R"({{"op_type": "{}"}})", op);
}

}  // namespace sim::cann
