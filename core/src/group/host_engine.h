// The ranks of one host, on the host plugin's communicator.
#pragma once

#include <vector>

#include "group/engine.h"
#include "group/fused.h"

namespace anynpu::group {

// The host plugin takes every collective and message as it is, and compares the ranks' calls.
class HostEngine final : public Engine {
 public:
  // Owns `comm`.
  HostEngine(Place place, anynpu_comm* comm) : Engine(std::move(place)), comm_(comm) {}
  ~HostEngine() override;

  Route run(const Collective& collective, const Context& context) override;
  Route run(const Op& op, const Context& context) override;
  bool offer(uint64_t key, const Context& context) override;

  Route post(const Message& message, const Context& context, MessageDone done) override;
  void post(const Message& message, const Context& context, MessageDone done, Claim claim);
  void progress(const std::function<bool()>& finished, Milliseconds at_most) override;

  void abort(const std::string& reason) noexcept override;
  void check_health() override;
  std::vector<anynpu_peer_state> peer_states() override;

 private:
  const Plugin& plugin_ = host_plugin();
  anynpu_comm* comm_;
  FusedComposer fused_{*this};
};

}  // namespace anynpu::group
