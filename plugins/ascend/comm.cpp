// Makes, breaks and frees communicators.
#include "plugins/ascend/comm.h"

#include <algorithm>
#include <fstream>
#include <map>
#include <memory>
#include <random>
#include <type_traits>
#include <vector>

#include "anynpu/plugin_support.h"
#include "anynpu/sdk_calls.h"
#include "plugins/ascend/tables.h"

namespace anynpu::ascend {
namespace {

using support::guarded;

// What a rank tells the others before a communicator is made.
struct Profile {
  char host[40] = {};
  bool deterministic = false;
  Agreement abilities;
};

// Rank 0's answer.
struct Invitation {
  Agreement agreed;
  HcclRootInfo root{};
};

template <typename Value>
std::string to_bytes(const Value& value) {
  static_assert(std::is_trivially_copyable_v<Value>);
  return {reinterpret_cast<const char*>(&value), sizeof(Value)};
}

template <typename Value>
Value from_bytes(std::string_view bytes) {
  if (bytes.size() != sizeof(Value)) {
    fail(ANYNPU_MISMATCH, "the ranks run different versions of the ascend plugin");
  }
  Value value;
  bytes.copy(reinterpret_cast<char*>(&value), sizeof(Value));
  return value;
}

// Rank 0 makes one answer from all ranks' offers, so that the store's load grows linearly. If it
// fails, all ranks do.
template <typename Decide>
std::string agree(const anynpu_comm_config& config, std::string_view topic, std::string_view offer,
                  const Decide& decide) {
  const auto key = [&](auto part) { return std::format("ascend/{}/{}", topic, part); };
  support::publish(config.rendezvous, key(config.rank), offer);
  if (config.rank == 0) {
    std::string answer;
    const anynpu_status status = support::catch_errors([&] {
      std::vector<std::string> offers;
      offers.reserve(config.size);
      for (int32_t rank = 0; rank < config.size; ++rank) {
        offers.push_back(support::look_up(config.rendezvous, key(rank)));
      }
      answer = decide(offers);
    });
    if (status != ANYNPU_OK) answer = support::last_error();
    support::publish(config.rendezvous, key("answer"), static_cast<char>(status) + answer);
  }
  const std::string answer = support::look_up(config.rendezvous, key("answer"));
  const auto status = static_cast<anynpu_status>(answer.at(0));
  if (status != ANYNPU_OK) fail(status, "on rank {}: {}", config.labels[0], answer.substr(1));
  return answer.substr(1);
}

// HCCL can't join chips of different generations.
void partition(const anynpu_comm_config* config, int32_t* island) {
  const std::string islands =
      agree(*config, "islands", cann().chip.family, [](const std::vector<std::string>& families) {
        std::map<std::string_view, int32_t> lowest;
        std::string answer;
        for (int32_t rank = 0; const std::string& family : families) {
          answer += to_bytes(lowest.try_emplace(family, rank++).first->second);
        }
        return answer;
      });
  for (int32_t rank = 0; rank < config->size; ++rank) {
    island[rank] = from_bytes<int32_t>(islands.substr(rank * sizeof(int32_t), sizeof(int32_t)));
  }
}

Profile own_profile() {
  const Sdk& sdk = cann();
  Profile profile{.deterministic = sdk.deterministic && sdk.chip.deterministic_switch};
  // Unlike the host's name, this is shared by its containers and by no other host.
  std::ifstream("/proc/sys/kernel/random/boot_id").getline(profile.host, sizeof(profile.host));
  profile.abilities.one_host = profile.host[0] != '\0';
  profile.abilities.uneven = sdk.hccl.HcclAllGatherV && sdk.hccl.HcclReduceScatterV;
  profile.abilities.fused = sdk.opapi.aclnnMatmulAllReduce && sdk.opapi.aclnnMatmulReduceScatter &&
                            sdk.opapi.aclnnAllGatherMatmul &&
                            support::bool_option("fused_ops", true);
  return profile;
}

Agreement common_ground(const anynpu_comm_config& config, const std::vector<std::string>& offers) {
  const auto first = from_bytes<Profile>(offers.front());
  Agreement agreed;
  for (int32_t rank = 0; rank < config.size; ++rank) {
    const auto profile = from_bytes<Profile>(offers[rank]);
    if (profile.deterministic != first.deterministic) {
      fail(ANYNPU_MISMATCH,
           "only one of ranks {} and {} has HCCL's deterministic mode on; give "
           "plugins.ascend.options.deterministic one value on all ranks",
           config.labels[0], config.labels[rank]);
    }
    agreed.one_host &= profile.abilities.one_host && std::ranges::equal(profile.host, first.host);
    agreed.uneven &= profile.abilities.uneven;
    agreed.fused &= profile.abilities.fused;
  }
  return agreed;
}

void apply_settings(const Profile& profile) {
  if (profile.deterministic) {
    call_hccl(cann().hccl.HcclSetConfig, HCCL_DETERMINISTIC, HcclConfigValue{.value = 1});
  }
}

void destroy(anynpu_comm* comm) {
  const std::unique_ptr<anynpu_comm> owned(comm);
  Device& device = *comm->device;
  sdk::Cleanup cleanup;
  std::optional<DeviceScope> scope;
  cleanup.run([&] { scope.emplace(device); });
  cleanup.run([&] { call_hccl(cann().hccl.HcclCommDestroy, comm->handle); });
  const anynpu_comm* holder = comm;
  device.fused_comm.compare_exchange_strong(holder, nullptr);
  cleanup.finish();
}

// Takes over the handles of consecutive ranks, and destroys them all if it fails.
void adopt(std::span<const HcclComm> handles, std::span<const int32_t> devices, int32_t first_rank,
           int32_t size, const Agreement& agreed, anynpu_comm** comms) {
  for (size_t i = 0; i < handles.size(); ++i) {
    comms[i] = new anynpu_comm{.handle = handles[i],
                               .device = &Device::at(devices[i]),
                               .rank = first_rank + static_cast<int32_t>(i),
                               .size = size,
                               .agreed = agreed};
  }
  try {
    for (size_t i = 0; i < handles.size(); ++i) {
      char name[COMM_NAME_MAX_LENGTH + 1] = {};
      call_hccl(cann().hccl.HcclGetCommName, handles[i], name);
      comms[i]->name = name;
    }
  } catch (...) {
    for (size_t i = 0; i < handles.size(); ++i) guarded<destroy>(std::exchange(comms[i], nullptr));
    throw;
  }
}

// Ranks that each held their own device's turn while they waited for another's could wait in a
// circle. So all take it, or all let go and try again.
std::unique_lock<std::timed_mutex> take_setup_turn(const anynpu_comm_config& config) {
  constexpr unsigned kLongestTryMs = 50;
  const auto all_have_it = [](const std::vector<std::string>& offers) {
    return std::ranges::count(offers, "no") == 0 ? "yes" : "no";
  };
  std::random_device random;
  for (int round = 0;; ++round) {
    std::unique_lock turn(Device::current().comm_setup,
                          std::chrono::milliseconds(random() % kLongestTryMs));
    const std::string topic = std::format("turn{}", round);
    if (agree(config, topic, turn ? "yes" : "no", all_have_it) == "yes") return turn;
  }
}

void create(const anynpu_comm_config* config, anynpu_comm** comm) {
  const int32_t device = Device::current_index();
  const auto turn = take_setup_turn(*config);
  const Profile profile = own_profile();
  apply_settings(profile);
  // All ranks have arrived once this returns, so HCCL's own, shorter timeout does not bite.
  const auto invitation = from_bytes<Invitation>(
      agree(*config, "comm", to_bytes(profile), [&](const std::vector<std::string>& offers) {
        Invitation answer{.agreed = common_ground(*config, offers)};
        call_hccl(cann().hccl.HcclGetRootInfo, &answer.root);
        return to_bytes(answer);
      }));
  HcclComm handle = nullptr;
  call_hccl(cann().hccl.HcclCommInitRootInfo, config->size, &invitation.root, config->rank,
            &handle);
  adopt({&handle, 1}, {&device, 1}, config->rank, config->size, invitation.agreed, comm);
}

void create_all(int32_t size, const int32_t* devices, int64_t /*timeout_ms*/, anynpu_comm** comms) {
  std::vector<int32_t> list(devices, devices + size);
  // HCCL expects every device to have a context.
  for (const int32_t device : list) const DeviceScope visit(Device::at(device));
  const DeviceScope scope(Device::at(list.at(0)));
  Profile profile = own_profile();
  profile.abilities.one_host = true;
  apply_settings(profile);
  std::vector<HcclComm> handles(size);
  call_hccl(cann().hccl.HcclCommInitAll, size, list.data(), handles.data());
  adopt(handles, list, 0, size, profile.abilities, comms);
}

// HCCL has no abort. The host ends queued work by aborting its streams.
void abort_comm(anynpu_comm* comm, const char* /*reason*/) { comm->is_aborted = true; }

void async_error(anynpu_comm* comm) {
  comm->check_not_aborted();
  if (!cann().chip.reports_async_errors) return;
  const DeviceScope scope(*comm->device);
  HcclResult fault = HCCL_SUCCESS;
  call_hccl(cann().hccl.HcclGetCommAsyncError, comm->handle, &fault);
  if (fault != HCCL_SUCCESS) throw hccl_error("an HCCL transfer", fault);
}

}  // namespace

const anynpu_comm_table kCommTable{
    .size = sizeof(anynpu_comm_table),
    .partition = guarded<partition>,
    .create = guarded<create>,
    .create_all = guarded<create_all>,
    .destroy = guarded<destroy>,
    .abort = guarded<abort_comm>,
    .async_error = guarded<async_error>,
    .supports = support::guarded_query<supports_collective>,
    .launch = guarded<launch_collective>,
    .transfer = guarded<transfer>,
};

}  // namespace anynpu::ascend
