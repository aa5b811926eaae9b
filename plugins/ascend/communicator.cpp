// Makes, breaks and frees communicators.
#include "plugins/ascend/communicator.h"

#include <fstream>

#include "anynpu/bootstrap.h"
#include "plugins/ascend/tables.h"

anynpu_comm::~anynpu_comm() {
  const anynpu_comm* holder = this;
  anynpu::ascend::Device::at(device()).fused_comm.compare_exchange_strong(holder, nullptr);
}

namespace anynpu::ascend {
namespace {

using sdk::from_bytes;
using sdk::to_bytes;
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

// HCCL can't join chips of different generations.
void partition(const anynpu_comm_config* config, int32_t* island) {
  sdk::partition_by(*config, cann().chip.family, island);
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

void fill_in(anynpu_comm& comm, int32_t size, const Agreement& agreed) {
  comm.size = size;
  comm.agreed = agreed;
  char name[COMM_NAME_MAX_LENGTH + 1] = {};
  comm.use([&](HcclComm handle) { call_hccl(cann().hccl.HcclGetCommName, handle, name); });
  comm.name = name;
}

void create(const anynpu_comm_config* config, anynpu_comm** comm) {
  const auto alone = sdk::lock_on_all_ranks(*config, Device::current().comm_setup);
  const Profile profile = own_profile();
  apply_settings(profile);
  const auto invitation = from_bytes<Invitation>(
      sdk::agree(*config, "comm", to_bytes(profile), [&](const std::vector<std::string>& offers) {
        Invitation answer{.agreed = common_ground(*config, offers)};
        call_hccl(cann().hccl.HcclGetRootInfo, &answer.root);
        return to_bytes(answer);
      }));
  const auto join = [invitation, device = Device::current_index(), rank = config->rank,
                     size = config->size] {
    Device::at(device).make_current();
    HcclComm handle = nullptr;
    call_hccl(cann().hccl.HcclCommInitRootInfo, size, &invitation.root, rank, &handle);
    auto made = std::make_unique<anynpu_comm>(handle, device, rank);
    fill_in(*made, size, invitation.agreed);
    return made;
  };
  *comm = sdk::join_before_deadline("HcclCommInitRootInfo", config->timeout_ms, join).release();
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
  std::vector<std::unique_ptr<anynpu_comm>> made(size);
  for (int rank = 0; rank < size; ++rank) {
    made[rank] = std::make_unique<anynpu_comm>(handles[rank], list[rank], rank);
  }
  for (const auto& comm : made) fill_in(*comm, size, profile.abilities);
  for (auto& comm : made) *comms++ = comm.release();
}

using Slots = sdk::NcclLikeSlots<anynpu_comm>;

}  // namespace

void HcclLibrary::check(HcclComm handle, int device) {
  if (!cann().chip.reports_async_errors) return;
  const DeviceScope scope(Device::at(device));
  HcclResult fault = HCCL_SUCCESS;
  call_hccl(cann().hccl.HcclGetCommAsyncError, handle, &fault);
  if (fault != HCCL_SUCCESS) throw hccl_error("an HCCL transfer", fault);
}

void HcclLibrary::destroy(HcclComm handle, int device) {
  sdk::Cleanup cleanup;
  std::optional<DeviceScope> scope;
  cleanup.run([&] { scope.emplace(Device::at(device)); });
  cleanup.run([&] { call_hccl(cann().hccl.HcclCommDestroy, handle); });
  cleanup.finish();
}

const anynpu_comm_table kCommTable{
    .size = sizeof(anynpu_comm_table),
    .partition = guarded<partition>,
    .create = guarded<create>,
    .create_all = guarded<create_all>,
    .destroy = guarded<Slots::destroy>,
    .abort = guarded<Slots::abort>,
    .async_error = guarded<Slots::async_error>,
    .supports = support::guarded_query<supports_collective>,
    .launch = guarded<launch_collective>,
    .transfer = guarded<transfer>,
};

}  // namespace anynpu::ascend
