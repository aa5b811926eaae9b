// Runs a device group's communication on the same ranks' host engine, through host memory.
#pragma once

#include <memory>
#include <mutex>

#include "group/engine.h"
#include "group/fused.h"

namespace anynpu::group {

// Collectives and sends wait for the context's stream.
class StagedEngine final : public Engine {
 public:
  explicit StagedEngine(std::shared_ptr<Engine> host)
      : Engine(host->place()), host_(std::move(host)) {}

  [[nodiscard]] Engine& host() const { return *host_; }

  Route run(const Collective& collective, const Context& context) override;
  Route run(const Op& op, const Context& context) override;
  Route post(const Message& message, const Context& context, MessageDone done) override;
  void progress(const std::function<bool()>& finished, Milliseconds at_most) override {
    host_->progress(finished, at_most);
  }
  void abort(const std::string& reason) noexcept override { host_->abort(reason); }
  void check_health() override { host_->check_health(); }
  std::vector<anynpu_peer_state> peer_states() override { return host_->peer_states(); }

 private:
  std::shared_ptr<Engine> host_;
  FusedComposer fused_{*this};
  // Takes received messages to the device without queueing behind other work.
  std::once_flag delivery_made_;
  std::shared_ptr<Stream> delivery_;
};

}  // namespace anynpu::group
