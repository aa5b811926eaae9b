// Makes groups: finds out who the ranks are, and builds the engine that fits them.
#include <algorithm>
#include <numeric>
#include <random>
#include <set>
#include <utility>

#include "anynpu/group.h"
#include "group/checked_group.h"
#include "group/islands/island_engine.h"
#include "group/plugin_engine.h"
#include "group/staged_engine.h"

namespace anynpu {
namespace group {
namespace {

class PrefixedStore final : public Store {
 public:
  PrefixedStore(std::shared_ptr<Store> store, std::string prefix)
      : store_(std::move(store)), prefix_(std::move(prefix)) {}

  void set(const std::string& key, std::string_view value) override {
    store_->set(prefix_ + key, value);
  }
  std::string get(const std::string& key, Milliseconds timeout) override {
    return store_->get(prefix_ + key, timeout);
  }

 private:
  std::shared_ptr<Store> store_;
  std::string prefix_;
};

// Lends the store to one set-up call of a plugin.
class CommSetup {
 public:
  CommSetup(const Place& place, const GroupOptions& options, const std::string& prefix)
      : store_(options.store, prefix),
        config_{.rank = place.rank,
                .size = place.size(),
                .labels = place.labels.data(),
                .timeout_ms = options.timeout.count(),
                .rendezvous = {.user = this, .set = set, .get = get}} {}

  [[nodiscard]] const anynpu_comm_config* config() const { return &config_; }

  void check(const Plugin& plugin, anynpu_status status) const {
    try {
      plugin.check(status);
    } catch (const Error& error) {
      if (store_error_.empty()) throw;
      fail(status, "{}: {}", error.what(), store_error_);
    }
  }

 private:
  template <typename Body>
  anynpu_status attempt(anynpu_status failure, const Body& body) {
    try {
      body();
      return ANYNPU_OK;
    } catch (const std::exception& error) {
      store_error_ = error.what();
      return failure;
    }
  }
  static anynpu_status set(void* user, const char* key, const void* value, size_t bytes) {
    auto& self = *static_cast<CommSetup*>(user);
    return self.attempt(ANYNPU_PEER_FAILED,
                        [&] { self.store_.set(key, {static_cast<const char*>(value), bytes}); });
  }
  static anynpu_status get(void* user, const char* key, const void** value, size_t* bytes) {
    auto& self = *static_cast<CommSetup*>(user);
    return self.attempt(ANYNPU_TIMEOUT, [&] {
      self.value_ = self.store_.get(key, Milliseconds(self.config_.timeout_ms));
      *value = self.value_.data();
      *bytes = self.value_.size();
    });
  }

  PrefixedStore store_;
  anynpu_comm_config config_;
  std::string value_;
  std::string store_error_;
};

struct Built {
  std::shared_ptr<Engine> engine;
  std::vector<int> islands;
};

uint64_t random_id() {
  std::random_device source;
  return std::uniform_int_distribution<uint64_t>()(source);
}

bool is_host(const Plugin& plugin) { return &plugin == &host_plugin(); }

Context host_context(Milliseconds timeout) {
  return {.plugin = &host_plugin(), .timeout = std::min(timeout, kLongestTimeout)};
}

std::vector<int> first_ranks(int size) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

Place checked_place(const GroupOptions& options) {
  if (options.size < 1 || options.rank < 0 || options.rank >= options.size) {
    fail(ANYNPU_INVALID_ARGUMENT, "rank {} is not in a group of size {}", options.rank,
         options.size);
  }
  if (!options.labels.empty() && std::ssize(options.labels) != options.size) {
    fail(ANYNPU_INVALID_ARGUMENT, "a group of size {} has {} labels", options.size,
         options.labels.size());
  }
  if (options.timeout <= Milliseconds(0)) {
    fail(ANYNPU_INVALID_ARGUMENT, "the group's timeout is {} ms; expected a positive one",
         options.timeout.count());
  }
  if (!options.store) fail(ANYNPU_INVALID_ARGUMENT, "a group needs a store");
  return {options.rank, options.labels.empty() ? first_ranks(options.size) : options.labels};
}

std::vector<int> partition(const Plugin& plugin, const Place& place, const GroupOptions& options,
                           const std::string& prefix) {
  std::vector<int> islands(place.size());
  if (plugin.comm.partition == nullptr || place.size() == 1) return islands;
  const CommSetup setup(place, options, prefix + "partition/");
  const DeviceGuard guard(plugin, options.device);
  setup.check(plugin, plugin.comm.partition(setup.config(), islands.data()));
  return islands;
}

bool is_one_island(const std::vector<int>& islands) { return std::ranges::max(islands) == 0; }

std::shared_ptr<PluginEngine> make_plugin_engine(const Plugin& plugin, const Place& place,
                                                 const GroupOptions& options,
                                                 const std::string& prefix,
                                                 std::shared_ptr<Engine> host) {
  const CommSetup setup(place, options, prefix + "comm/");
  const DeviceGuard guard(plugin, options.device);
  anynpu_comm* comm = nullptr;
  setup.check(plugin, plugin.comm.create(setup.config(), &comm));
  return std::make_shared<PluginEngine>(place, plugin, options.device, comm, std::move(host));
}

Built build_on_host(const Place& place, GroupOptions options) {
  const Plugin& plugin = host_plugin();
  options.device = 0;
  std::vector<int> islands = partition(plugin, place, options, "host/");
  if (is_one_island(islands)) {
    return {make_plugin_engine(plugin, place, options, "host/", nullptr), islands};
  }
  if (!options.connect) {
    fail(ANYNPU_UNSUPPORTED, "the ranks are on several hosts, but the group has no transport");
  }
  Layout layout(place.rank, islands);
  Place at_home{.rank = layout.seat_of(place.rank)};
  for (const int mate : layout.mates()) at_home.labels.push_back(place.labels[mate]);
  auto local = make_plugin_engine(plugin, at_home, options,
                                  std::format("host/{}/", islands[place.rank]), nullptr);
  return {
      std::make_shared<IslandEngine>(place, std::move(layout), std::move(local), options.connect()),
      islands};
}

// Ranks whose identities are equal can share a communicator, and route calls alike.
struct Identity {
  std::array<char, 64> plugin{};
  uint32_t features = 0;
  uint32_t slots = 0;
  bool operator==(const Identity&) const = default;
};

Identity identity_of(const Plugin& plugin) {
  Identity identity{.features = plugin.abi.features};
  plugin.name.copy(identity.plugin.data(), identity.plugin.size());
  for (const bool present :
       {is_host(plugin), plugin.comm.create != nullptr, plugin.comm.partition != nullptr,
        plugin.comm.transfer != nullptr, plugin.comm.post != nullptr}) {
    identity.slots = (identity.slots << 1) | (present ? 1 : 0);
  }
  return identity;
}

// What ranks tell each other over their host engine, which costs the store nothing.
struct Greeting {
  Identity identity;
  uint64_t group_id = 0;  // the first rank's counts
};

Built build(const Plugin& plugin, const Place& place, const GroupOptions& options, Built host,
            std::span<const Greeting> all) {
  std::vector<int> islands;
  islands.reserve(all.size());
  for (const Greeting& greeting : all) {
    const auto first = std::ranges::find(all, greeting.identity, &Greeting::identity);
    islands.push_back(static_cast<int>(first - all.begin()));
  }
  if (is_one_island(islands) && is_host(plugin)) return host;
  if (is_one_island(islands) && plugin.comm.create != nullptr) {
    islands = partition(plugin, place, options, "device/");
    if (is_one_island(islands)) {
      auto engine = make_plugin_engine(plugin, place, options, "device/", host.engine);
      engine->share_capabilities(host_context(options.timeout));
      return {engine, islands};
    }
  }
  return {std::make_shared<StagedEngine>(host.engine), islands};
}

// Unowned until an engine takes each.
std::vector<anynpu_comm*> create_comms(const Plugin& plugin, std::span<const int> devices,
                                       Milliseconds timeout) {
  std::vector<anynpu_comm*> comms(devices.size());
  const DeviceGuard guard(plugin, devices[0]);
  plugin.check(plugin.comm.create_all(static_cast<int32_t>(devices.size()), devices.data(),
                                      timeout.count(), comms.data()));
  return comms;
}

}  // namespace
}  // namespace group

std::shared_ptr<Group> Group::create(const Plugin& plugin, const GroupOptions& options) {
  using namespace group;
  const Place place = checked_place(options);
  Built host;
  if (options.host_group) {
    const auto& given = dynamic_cast<const CheckedGroup&>(*options.host_group);
    if (given.rank() != options.rank || given.size() != options.size) {
      fail(ANYNPU_INVALID_ARGUMENT, "the host group has rank {} of {}; expected rank {} of {}",
           given.rank(), given.size(), options.rank, options.size);
    }
    host = {given.engine(), given.islands()};
  } else {
    host = build_on_host(place, options);
  }
  try {
    const Greeting mine{identity_of(plugin), random_id()};
    const auto all = host.engine->all_gather<Greeting>({&mine, 1}, host_context(options.timeout));
    Built built = build(plugin, place, options, host, all);
    return std::make_shared<CheckedGroup>(plugin, options.device, options.timeout, all[0].group_id,
                                          std::move(built.islands), std::move(built.engine));
  } catch (const std::exception& error) {
    host.engine->abort(error.what());
    throw;
  }
}

std::vector<std::shared_ptr<Group>> Group::create_all(const Plugin& plugin,
                                                      std::span<const int> devices,
                                                      Milliseconds timeout) {
  using namespace group;
  const int available = device_count(plugin);
  const auto exists = [&](int device) { return device >= 0 && device < available; };
  const bool distinct = std::set(devices.begin(), devices.end()).size() == devices.size();
  if (devices.empty() || !std::ranges::all_of(devices, exists) ||
      (!distinct && !plugin.has(ANYNPU_HOST_MEMORY))) {
    fail(ANYNPU_INVALID_ARGUMENT, "the devices are [{}]; expected distinct ones from 0 to {}",
         join(devices), available - 1);
  }
  const int size = static_cast<int>(devices.size());
  const auto place_of = [&](int rank) { return Place{rank, first_ranks(size)}; };

  std::vector<std::shared_ptr<Engine>> engines(size);
  const auto host_comms = create_comms(host_plugin(), std::vector(size, 0), timeout);
  for (int rank = 0; rank < size; ++rank) {
    engines[rank] =
        std::make_shared<PluginEngine>(place_of(rank), host_plugin(), 0, host_comms[rank], nullptr);
  }
  if (!is_host(plugin) && plugin.comm.create_all != nullptr) {
    const auto comms = create_comms(plugin, devices, timeout);
    std::vector<std::shared_ptr<PluginEngine>> made(size);
    for (int rank = 0; rank < size; ++rank) {
      engines[rank] = made[rank] = std::make_shared<PluginEngine>(
          place_of(rank), plugin, devices[rank], comms[rank], engines[rank]);
    }
    PluginEngine::share_capabilities(made);
  } else if (!is_host(plugin)) {
    for (auto& engine : engines) engine = std::make_shared<StagedEngine>(engine);
  }

  std::vector<std::shared_ptr<Group>> groups(size);
  const uint64_t id = random_id();
  for (int rank = 0; rank < size; ++rank) {
    groups[rank] = std::make_shared<CheckedGroup>(plugin, devices[rank], timeout, id,
                                                  std::vector(size, 0), engines[rank]);
  }
  return groups;
}

}  // namespace anynpu
