#include "backend/named_group.h"

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "backend/backend.h"

namespace anynpu::torch_ext {
namespace {

struct NamedGroup {
  std::string name;
  c10::intrusive_ptr<c10d::ProcessGroup> group;
};

NamedGroup find_group(const std::string& name) {
  const std::string registered = name.empty() ? Backend::default_group_name() : name;
  try {
    return {registered, c10d::resolve_process_group(registered)};
  } catch (const c10::Error&) {
    TORCH_CHECK_VALUE(!name.empty(),
                      "there is no process group yet; call "
                      "torch.distributed.init_process_group(\"anynpu\") first");
    TORCH_CHECK_VALUE(false, "unknown group '", name,
                      "'; expected a process group's group_name, or \"\" for the default group");
  }
}

}  // namespace

GroupPlace place_in_group(const std::string& name) {
  auto [registered, group] = find_group(name);
  return {group->getRank(), group->getSize(), std::move(registered)};
}

void run_in_group(const std::string& name, const Op& op, c10::ArrayRef<at::TensorBase> tensors) {
  const auto [registered, group] = find_group(name);
  const c10::Device device = tensors.at(0).device();
  TORCH_CHECK_VALUE(group->hasBackendForDeviceType(device.type()), "the group '", registered,
                    "' has no backend for tensors on ", device, "; expected the backend anynpu");
  const auto given = group->getBackend(device.type());
  Backend* backend = Backend::unwrap(*given);
  TORCH_CHECK_VALUE(backend != nullptr, "the group '", registered, "' has the backend ",
                    given->getBackendName(), " for tensors on ", device, "; expected anynpu");
  backend->run(op, device);
}

bool offer_in_group(const std::string& name, uint64_t key, c10::Device device) {
  // Not through torch's debug wrapper: there a peer's collective first waits for this rank on Gloo.
  auto* backend = dynamic_cast<Backend*>(find_group(name).group->getBackend(device.type()).get());
  return backend != nullptr && backend->offer(key, device);
}

}  // namespace anynpu::torch_ext
