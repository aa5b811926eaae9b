// The ranks of one island of devices, on their plugin's communicator.
#pragma once

#include <memory>
#include <unordered_set>

#include "group/device/call_launcher.h"
#include "group/device/device_messages.h"
#include "group/device/launch_thread.h"

namespace anynpu::group {

// Chooses the thread on which each call is launched.
class DeviceEngine final : public Engine {
 public:
  // Owns `comm`. `host` is the same ranks' engine on the host plugin, for this one's use alone.
  DeviceEngine(const Plugin& plugin, int device, anynpu_comm* comm,
               const std::shared_ptr<Engine>& host, bool is_one_process = false);
  ~DeviceEngine() override;

  // As CallLauncher's; to be settled before the first call.
  [[nodiscard]] std::span<uint8_t> capabilities() { return launcher_->capabilities(); }

  Route run(const Collective& collective, const Context& context) override;
  Route run(const Op& op, const Context& context) override;
  bool offer(uint64_t key, const Context& context) override;

  [[nodiscard]] QueueMark mark() const override;
  bool has_reached(QueueMark mark) override;
  [[nodiscard]] bool has_buffered_sends() const override { return messages_.has_buffered_sends(); }

  Route post(const Message& message, const Context& context, MessageDone done) override;
  void progress(const std::function<bool()>& finished, Milliseconds at_most) override;

  void abort(const std::string& reason) noexcept override { launcher_->abort(reason); }
  void throw_if_broken() const override { health_.check(); }
  void note_raised() override { health_.timelines()->was_raised = true; }
  void check_health() override;
  std::vector<anynpu_peer_state> peer_states() override { return health_.host().peer_states(); }

 private:
  template <typename Call>
  Route dispatch(const Call& call, const Signature& signature, bool asks_peers,
                 const Context& context);
  [[nodiscard]] bool moves_messages() const;

  const Plugin& plugin_;
  int device_;
  std::shared_ptr<CallLauncher> launcher_;
  GroupHealth& health_;
  StagedEngine staged_;
  DeviceMessages messages_;
  std::unordered_set<size_t> launched_kinds_;
  LaunchThread launch_thread_;
};

}  // namespace anynpu::group
