// Makes groups: finds out who the ranks are, and builds the engine that fits them.
#include <algorithm>
#include <numeric>
#include <random>
#include <set>
#include <utility>

#include "anynpu/group.h"
#include "group/checked_group.h"
#include "group/comm_setup.h"
#include "group/device/device_engine.h"
#include "group/host_engine.h"
#include "group/islands/island_engine.h"
#include "group/staged_engine.h"

namespace anynpu {
namespace group {
namespace {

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

CommSetup setup_for(const Plugin& plugin, const Place& place, const GroupOptions& options,
                    std::string prefix) {
  return {plugin, place, *options.store, std::move(prefix), options.timeout};
}

bool is_one_island(const std::vector<int>& islands) { return std::ranges::max(islands) == 0; }

Built build_on_host(const Place& place, const GroupOptions& options) {
  const Plugin& plugin = host_plugin();
  const auto engine_for = [&](const Place& ranks, std::string prefix) {
    return std::make_shared<HostEngine>(
        ranks, setup_for(plugin, ranks, options, std::move(prefix)).create());
  };
  std::vector<int> islands = setup_for(plugin, place, options, "host/partition/").partition();
  if (is_one_island(islands)) return {engine_for(place, "host/comm/"), islands};
  if (!options.connect) {
    fail(ANYNPU_UNSUPPORTED, "the ranks are on several hosts, but the group has no transport");
  }
  IslandLayout layout(place.rank, islands);
  Place on_island{.rank = layout.local_rank_of(place.rank)};
  for (const int member : layout.local_members()) on_island.labels.push_back(place.labels[member]);
  auto local = engine_for(on_island, std::format("host/{}/comm/", islands[place.rank]));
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
    const DeviceGuard guard(plugin, options.device);
    islands = setup_for(plugin, place, options, "device/partition/").partition();
    if (is_one_island(islands)) {
      anynpu_comm* comm = setup_for(plugin, place, options, "device/comm/").create();
      auto engine = std::make_shared<DeviceEngine>(plugin, options.device, comm, host.engine);
      const Span table{engine->capabilities().data(), engine->capabilities().size()};
      host.engine->run({.kind = ANYNPU_ALL_REDUCE,
                        .dtype = ANYNPU_UINT8,
                        .reduce = ANYNPU_MIN,
                        .send = &table,
                        .recv = &table},
                       host_context(options.timeout));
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
  const Built host = build_on_host(place, options);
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
    engines[rank] = std::make_shared<HostEngine>(place_of(rank), host_comms[rank]);
  }
  if (!is_host(plugin) && plugin.comm.create_all != nullptr) {
    const auto comms = create_comms(plugin, devices, timeout);
    std::vector<std::span<uint8_t>> tables;
    for (int rank = 0; rank < size; ++rank) {
      auto made = std::make_shared<DeviceEngine>(plugin, devices[rank], comms[rank], engines[rank],
                                                 /*is_one_process=*/true);
      tables.push_back(made->capabilities());
      std::ranges::transform(tables[0], tables[rank], tables[0].begin(), std::bit_and());
      engines[rank] = std::move(made);
    }
    for (int rank = 1; rank < size; ++rank) std::ranges::copy(tables[0], tables[rank].begin());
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
