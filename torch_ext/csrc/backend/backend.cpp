// A backend's life: the handshake with its peers, its executors, splitting and leaving.
#include "backend/backend.h"

#include <boost/algorithm/string/predicate.hpp>
#include <numeric>

#include "anynpu/dump.h"
#include "backend/batch_work.h"
#include "backend/group_executor.h"
#include "backend/rendezvous.h"

namespace anynpu::torch_ext {
namespace {

// What each rank tells the others in the handshake.
enum RankFlag : char { kHasDevice = 1, kUsesHostPlugin = 2 };

struct DefaultGroup {
  std::mutex mutex;
  std::weak_ptr<GroupExecutor> executor;
  std::string name;
};

DefaultGroup& default_group() {
  static auto* group = new DefaultGroup;
  return *group;
}

// Null unless the default group is open and ours.
std::shared_ptr<GroupExecutor> default_executor() {
  const std::lock_guard lock(default_group().mutex);
  auto executor = default_group().executor.lock();
  return executor && !executor->is_closed() ? executor : nullptr;
}

// A store can't tell a dead rank from a slow one, but the default group can.
void check_alive(std::span<const int> global_ranks) {
  const auto executor = default_executor();
  const auto states = executor ? executor->peer_states() : std::vector<anynpu_peer_state>();
  for (const int rank : global_ranks) {
    const anynpu_peer_state state = rank < std::ssize(states) ? states[rank] : ANYNPU_PEER_PRESENT;
    if (state == ANYNPU_PEER_LEFT || state == ANYNPU_PEER_LOST) {
      fail(ANYNPU_PEER_FAILED, "a new group can't form: {}", departure_error(rank, state).what());
    }
  }
}

class TorchStore final : public PolledStore {
 public:
  TorchStore(c10::intrusive_ptr<c10d::Store> store, std::string prefix, std::vector<int> members)
      : store_(std::move(store)), prefix_(std::move(prefix)), members_(std::move(members)) {}

  void set(const std::string& key, std::string_view value) override {
    store_->set(prefix_ + key, std::vector<uint8_t>(value.begin(), value.end()));
  }
  std::optional<std::string> find(const std::string& key) override {
    if (!store_->check({prefix_ + key})) return std::nullopt;
    return store_->get_to_str(prefix_ + key);
  }
  void check_peers() override { check_alive(members_); }

 private:
  c10::intrusive_ptr<c10d::Store> store_;
  std::string prefix_;
  std::vector<int> members_;
};

template <typename Body>
void raising_to_user(const Body& body) {
  try {
    body();
  } catch (const Error& error) {
    raise_to_user(error);
  }
}

c10d::Backend::Options options_for(const c10d::DistributedBackendOptions& given) {
  c10d::Backend::Options options(kBackendName, std::chrono::round<Milliseconds>(given.timeout));
  options.group_name = given.group_id;
  auto& ranks = options.global_ranks_in_group;
  ranks.assign(given.global_ranks_in_group.begin(), given.global_ranks_in_group.end());
  if (ranks.empty()) {
    ranks.resize(given.group_size);
    std::iota(ranks.begin(), ranks.end(), 0);
  }
  return options;
}

}  // namespace

Backend::Backend(const c10d::DistributedBackendOptions& options, PythonServices python)
    : Backend(options.store, options.group_rank, options_for(options), python) {
  owner_ = options.process_group.get();
  if (options.global_ranks_in_group.empty()) {
    set_dump_rank(rank_);
    const std::lock_guard lock(default_group().mutex);
    default_group().executor = host_executor_;
    default_group().name = options.group_id;
  }
}

Backend::Backend(c10::intrusive_ptr<c10d::Store> store, int rank, const Options& options,
                 PythonServices python)
    : c10d::Backend(rank, static_cast<int>(options.global_ranks_in_group.size())),
      python_(python),
      store_(std::move(store)),
      options_(c10::make_intrusive<compat::OptionsWithOwner>(options, this)),
      global_ranks_(options.global_ranks_in_group.begin(), options.global_ranks_in_group.end()),
      timeout_(bounded(options.timeout)) {
  raising_to_user([&] {
    const Plugin& host = host_plugin();
    const bool uses_host_plugin = boost::iequals(active_config().plugin.value, host.name);
    const char flags =
        (python_.is_device_enabled() ? kHasDevice : 0) | (uses_host_plugin ? kUsesHostPlugin : 0);
    TorchStore root(store_, "", global_ranks_);
    const Handshake agreed = handshake(root, rank_, global_ranks_, flags, timeout_);
    const auto all_have = [&](RankFlag bit) {
      return std::ranges::all_of(agreed.flags, [&](char theirs) { return (theirs & bit) != 0; });
    };
    prefix_ = agreed.prefix;
    all_use_host_plugin_ = all_have(kUsesHostPlugin);
    host_executor_ = open_executor(Group::create(host, group_options("host")), c10::kCPU);
    // The device's group is made now: its first use may be a message, in which only two ranks take
    // part.
    if (all_have(kHasDevice))
      executor_for(c10::impl::VirtualGuardImpl(c10::kPrivateUse1).getDevice());
  });
  init();
}

Backend::~Backend() { options_->owner = nullptr; }

Backend* Backend::unwrap(c10d::Backend& backend) {
  if (auto* own = dynamic_cast<Backend*>(&backend)) return own;
  return static_cast<Backend*>(compat::find_wrapped_backend(backend, kBackendName));
}

// Torch numbers groups from 0, but a failed attempt to make one also takes a number.
std::string Backend::default_group_name() {
  if (!default_executor()) return "0";
  const std::lock_guard lock(default_group().mutex);
  return default_group().name;
}

void Backend::prepare_for_exit() { GroupExecutor::drain_and_stop_all(); }

void Backend::run(const Op& op, c10::Device device) { executor_for(device).run(op, timeout_); }

bool Backend::offer(uint64_t key, c10::Device device) {
  return executor_for(device).offer(key, timeout_);
}

GroupOptions Backend::group_options(const std::string& part) {
  const std::string prefix = std::format("{}{}/", prefix_, part);
  const Milliseconds timeout = timeout_;
  return {.rank = rank_,
          .size = size_,
          .labels = global_ranks_,
          .timeout = timeout,
          .store = std::make_shared<TorchStore>(store_, prefix, global_ranks_),
          .connect = [this, prefix, timeout] {
            return gloo_.open_transport(
                [&] { return python_.make_gloo(store_, prefix + "gloo", rank_, size_, timeout); });
          }};
}

GroupExecutor& Backend::executor_for(c10::Device device) {
  if (device.is_cpu()) return *host_executor_;
  TORCH_CHECK_VALUE(device.is_privateuseone(), "anynpu got a tensor on ", device,
                    "; expected the CPU or the device from anynpu.enable_device()");
  if (!has_device_executor_) raising_to_user([&] { open_device_executor(device); });
  const c10::Device bound = device_executor_->device();
  TORCH_CHECK_VALUE(bound.is_cpu() || bound == device, "a tensor is on ", device,
                    ", but this process group serves ", bound,
                    "; choose the device before making the group");
  return *device_executor_;
}

void Backend::open_device_executor(c10::Device device) {
  origin_.check();
  const std::lock_guard lock(device_mutex_);
  if (has_device_executor_) return;
  if (host_executor_->is_closed()) fail_closed();
  const Plugin& plugin = configured_plugin();
  if (all_use_host_plugin_ && &plugin == &host_plugin()) {
    device_executor_ = host_executor_;
  } else {
    GroupOptions options = group_options("device");
    options.device = context_for(device).device;
    device_executor_ = open_executor(Group::create(plugin, options), device);
  }
  has_device_executor_ = true;
}

std::vector<std::shared_ptr<GroupExecutor>> Backend::executors() const {
  if (!has_device_executor_ || device_executor_ == host_executor_) return {host_executor_};
  return {device_executor_, host_executor_};
}

c10::intrusive_ptr<c10d::Backend::Options> Backend::getBackendOptions() { return options_; }

void Backend::setTimeout(Milliseconds timeout) { timeout_ = options_->timeout = bounded(timeout); }

void Backend::setGroupUid(const std::string& name) {
  c10d::Backend::setGroupUid(name);
  if (auto* owner = std::exchange(owner_, nullptr)) recorder_.attach(*owner);
}

// Only the members take part in the handshake, so a rank outside `ranks` has nothing to do.
c10::intrusive_ptr<c10d::Backend> Backend::split(const c10::intrusive_ptr<c10d::Store>& store,
                                                 const std::vector<int>& ranks,
                                                 const c10::intrusive_ptr<Options>& opts) {
  // Torch may ask once for each device type.
  if (latest_split_ && latest_split_->store_ == store) return std::move(latest_split_);
  Options options(kBackendName, opts->timeout);
  options.group_name = opts->group_name;
  options.group_desc = opts->group_desc;
  for (const int member : ranks) {
    check_rank("a rank of the split", member);
    options.global_ranks_in_group.push_back(global_ranks_[member]);
  }
  const auto place = std::ranges::find(ranks, rank_);
  if (place == ranks.end()) return nullptr;
  latest_split_ = c10::make_intrusive<Backend>(store, place - ranks.begin(), options, python_);
  return latest_split_;
}

void Backend::startCoalescing() {
  coalesced_.clear();
  coalescer_ = std::this_thread::get_id();
}

WorkPtr Backend::endCoalescing() {
  coalescer_ = std::thread::id();
  return c10::make_intrusive<BatchWork>(rank_, std::exchange(coalesced_, {}));
}

c10d::ErrorType Backend::getError() {
  for (const auto& executor : executors()) {
    const auto failure = executor->failure();
    if (!failure) continue;
    if (failure->status() == ANYNPU_TIMEOUT) return c10d::ErrorType::TIMEOUT;
    return failure->status() == ANYNPU_PEER_FAILED ? c10d::ErrorType::REMOTE_ERROR
                                                   : c10d::ErrorType::COMM_ERROR;
  }
  return c10d::ErrorType::SUCCESS;
}

void Backend::abort() {
  for (const auto& executor : executors()) executor->abort("the process group was aborted");
  shutdown();
}

void Backend::shutdown() {
  if (origin_.is_forked()) return;
  latest_split_.reset();
  recorder_.detach();
  // Between hosts, closing one executor ends the connections that the other's work still needs.
  for (const auto& executor : executors()) {
    if (!executor->is_closed()) executor->drain_and_stop();
  }
  for (const auto& executor : executors()) executor->close();
}

}  // namespace anynpu::torch_ext
