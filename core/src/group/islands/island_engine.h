// Ranks on the host plugin that form several islands.
#pragma once

#include <atomic>
#include <memory>

#include "group/fused.h"
#include "group/host_engine.h"
#include "group/islands/header_exchange.h"
#include "group/islands/remote_messages.h"

namespace anynpu::group {

class IslandEngine final : public Engine {
 public:
  // `local` joins the ranks of this rank's island.
  IslandEngine(Place place, IslandLayout layout, std::shared_ptr<HostEngine> local,
               std::shared_ptr<Transport> transport);
  ~IslandEngine() override;

  Route run(const Collective& collective, const Context& context) override;
  Route run(const Op& op, const Context& context) override;
  bool offer(uint64_t key, const Context& context) override;
  std::vector<Signature> agree(const Signature& mine, const Context& context) override;

  Route post(const Message& message, const Context& context, MessageDone done) override;
  void progress(const std::function<bool()>& finished, Milliseconds at_most) override;

  void abort(const std::string& reason) noexcept override;
  void check_health() override;
  std::vector<anynpu_peer_state> peer_states() override;

 private:
  template <typename Body>
  void call(const Context& context, const Body& body);
  void post_locally(Message message, const Context& context, MessageDone done, Claim claim);
  void receive_from_any(const Message& message, const Context& context, MessageDone done);

  IslandLayout layout_;
  PeerMonitor monitor_;
  HeaderExchange headers_;
  RemoteMessages remote_messages_;
  FusedComposer fused_{*this};
  std::atomic<size_t> local_messages_ = 0;
  std::shared_ptr<HostEngine> local_;  // last, because its messages' callbacks use the rest
};

}  // namespace anynpu::group
