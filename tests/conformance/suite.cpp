#include "suite.h"

#include <barrier>
#include <iostream>
#include <numeric>
#include <set>
#include <thread>

#include "anynpu/plugin_support.h"
#include "folder_store.h"
#include "target.h"

namespace anynpu::conformance {
namespace {

using MakeTarget = std::function<std::unique_ptr<Target>()>;

Context place_on(const Plugin& plugin, int device, const Settings& settings) {
  return {.plugin = &plugin, .device = device, .timeout = std::chrono::seconds(settings.timeout_s)};
}

anynpu_comm* create_comm(const Context& where, int size, Store& store) {
  const Plugin& plugin = *where.plugin;
  if (plugin.comm.create == nullptr) throw Unsupported{};
  struct Lent {
    Store& store;
    Milliseconds timeout;
    std::string value;
  } lent{store, where.timeout};
  const auto set = [](void* user, const char* key, const void* value, size_t bytes) {
    return support::catch_errors([&] {
      static_cast<Lent*>(user)->store.set(key, {static_cast<const char*>(value), bytes});
    });
  };
  const auto get = [](void* user, const char* key, const void** value, size_t* bytes) {
    Lent& self = *static_cast<Lent*>(user);
    return support::catch_errors([&] {
      self.value = self.store.get(key, self.timeout);
      *value = self.value.data();
      *bytes = self.value.size();
    });
  };
  std::vector<int32_t> labels(size);
  std::iota(labels.begin(), labels.end(), 0);
  const anynpu_comm_config config{
      where.device, size, labels.data(), where.timeout.count(), {&lent, set, get}};
  anynpu_comm* comm = nullptr;
  plugin.check(plugin.comm.create(&config, &comm));
  return comm;
}

void check_alone(const Settings& settings, const Context& where) {
  for (const bool through_core : {false, true}) {
    const std::string prefix = through_core ? "Core" : "ABI";
    const auto target = through_core ? core_target(where) : abi_target(where);
    const auto run = [&](const char* title, void (*cases)(Section&, Target&)) {
      Section section(settings, prefix + title, 0, false);
      cases(section, *target);
    };
    if (!through_core) run(", runtime", check_runtime);
    run(", ops", check_ops);
    run(", MX ops", check_mx);
    run(", graphs", check_graphs);
  }
}

// `meet` returns once all ranks have called it.
void check_together(Section section, const MakeTarget& make, bool all_dtypes,
                    const std::function<void()>& meet) {
  std::unique_ptr<Target> target;
  if (section.set_up("create", [&] { target = make(); })) {
    check_collectives(section, *target, all_dtypes);
    check_messages(section, *target);
    check_fused(section, *target);
    section.check("no asynchronous error", [&] { target->check_health(); });
  }
  meet();
  section.check("abort fails later calls", [&] {
    target->abort();
    try {
      const Tensor tensor = target->fresh_arena().tensor(ANYNPU_FLOAT32, {1});
      const Span one{tensor.data, 1};
      target->run({.kind = ANYNPU_ALL_REDUCE, .dtype = tensor.dtype, .send = &one, .recv = &one},
                  false);
    } catch (const Error&) {
      return;
    }
    require(false, "an all_reduce succeeded");
  });
}

}  // namespace

void run_as_rank(const Settings& settings, int rank) {
  const Plugin& plugin = configured_plugin();
  const int ranks = std::min(settings.ranks, device_count(plugin));
  if (rank >= ranks) return;
  const Context where = place_on(plugin, rank, settings);
  const DeviceGuard guard(where);
  if (rank == 0) {
    std::cout << std::format("Plugin {} ({}), on {} devices of type {}\n", plugin.name,
                             plugin.library.string(), ranks, device_info(plugin, 0).name)
              << std::flush;
  }

  for (const int size : std::set{1, std::min(2, ranks), ranks}) {
    if (rank >= size) continue;
    for (const bool through_core : {false, true}) {
      const std::string title = std::format("{}, group of {}", through_core ? "Core" : "ABI", size);
      const auto store = std::make_shared<FolderStore>(settings.folder / title);
      const auto make = [&] {
        if (!through_core) return abi_target(where, create_comm(where, size, *store), rank, size);
        return core_target(where, Group::create(plugin, {.rank = rank,
                                                         .size = size,
                                                         .device = rank,
                                                         .timeout = where.timeout,
                                                         .store = store}));
      };
      const auto meet = [&] {
        store->set(std::format("finished/{}", rank), "");
        for (int peer = 0; peer < size; ++peer)
          store->get(std::format("finished/{}", peer), where.timeout);
      };
      check_together({settings, title, rank, true}, make, size == ranks, meet);
    }
  }
  if (rank == 0) check_alone(settings, where);
}

void run_as_threads(const Settings& settings) {
  const Plugin& plugin = configured_plugin();
  const int size = std::min({settings.ranks, device_count(plugin), 2});
  std::vector<int> devices(size);
  std::iota(devices.begin(), devices.end(), 0);
  const Milliseconds timeout = std::chrono::seconds(settings.timeout_s);

  for (const bool through_core : {false, true}) {
    const std::string title = through_core ? "Core, one process" : "ABI, one process";
    std::vector<anynpu_comm*> comms(size);
    std::vector<std::shared_ptr<Group>> groups;
    const bool created = Section(settings, title, 0, true).set_up("create_all", [&] {
      if (through_core) {
        groups = Group::create_all(plugin, devices, timeout);
        return;
      }
      if (plugin.comm.create_all == nullptr) throw Unsupported{};
      const DeviceGuard guard(plugin, 0);
      plugin.check(plugin.comm.create_all(size, devices.data(), timeout.count(), comms.data()));
    });
    std::barrier finished(size);
    std::vector<std::jthread> threads;
    for (int rank = 0; rank < size && created; ++rank) {
      threads.emplace_back([&, rank] {
        const Context where = place_on(plugin, rank, settings);
        const DeviceGuard guard(where);
        const auto make = [&] {
          return through_core ? core_target(where, std::move(groups[rank]))
                              : abi_target(where, comms[rank], rank, size);
        };
        check_together({settings, title, rank, true}, make, false,
                       [&] { finished.arrive_and_wait(); });
      });
    }
  }
}

}  // namespace anynpu::conformance
