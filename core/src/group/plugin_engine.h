// The ranks of one island, on their plugin's communicator.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "group/desertion_watch.h"
#include "group/engine.h"
#include "group/fused.h"
#include "group/staged_engine.h"

namespace anynpu::group {

// What the plugin lacks is composed, in plugin_collectives.cpp and fused.cpp. Routes depend only on
// what is equal on all ranks.
class PluginEngine final : public Engine {
 public:
  // Owns `comm`. `host` is the same ranks' engine on the host plugin, which itself has none.
  PluginEngine(Place place, const Plugin& plugin, int device, anynpu_comm* comm,
               std::shared_ptr<Engine> host);

  // Keeps only the collectives that every rank supports. Called on all ranks.
  void share_capabilities(const Context& host_context);
  // The same, for the engines of one process.
  static void share_capabilities(std::span<const std::shared_ptr<PluginEngine>> engines);

  Route run(const Collective& collective, const Context& context) override;
  Route run(const Op& op, const Context& context) override;
  bool offer(uint64_t key, const Context& context) override;

  [[nodiscard]] bool is_stream_ordered(const Message& message) const override;
  void transfer(std::span<const Message> messages, const Context& context) override;
  Route post(const Message& message, const Context& context, MessageDone done) override;
  // Only for a plugin that has post().
  void post_natively(const Message& message, const Context& context, MessageDone done, Claim claim);
  void progress(const std::function<bool()>& finished, Milliseconds at_most) override;

  void abort(const std::string& reason) noexcept override;
  void check_health() override;
  std::vector<int> departed_ranks() override;

 private:
  static size_t index_of(anynpu_collective_kind kind, anynpu_dtype dtype, anynpu_reduce_op reduce,
                         bool uneven);
  [[nodiscard]] bool supports(const Collective& c, bool uneven) const;
  [[nodiscard]] bool supports(const Collective& c) const;
  [[nodiscard]] bool posts_natively() const;
  StagedEngine& staged();

  void launch(const Collective& c, const Context& context);
  void launch(const Op& op, const Context& context);
  void launch_transfer(std::span<const Message> messages, const Context& context);

  // Compositions.
  void launch_packed(const Collective& c, const Context& context);
  Route compose(const Collective& c, const Context& context);
  Route barrier(const Context& context);
  Route move(const Collective& c, const Context& context);
  Route reduce(const Collective& c, const Context& context);
  Route reduce_by_sum(Rewritten piece, const Context& context);
  Route reduce_by_moving(const Rewritten& piece, std::span<const double> factors,
                         const Context& context);

  const Plugin& plugin_;
  int device_;
  std::once_flag listening_;
  SharedRanks departed_;
  std::unique_ptr<anynpu_comm, std::function<void(anynpu_comm*)>> comm_;
  std::vector<uint8_t> supported_;  // by index_of()
  std::optional<StagedEngine> staged_;
  FusedComposer fused_{*this};
  // Sums to 0 over the ranks while both ends have queued each of the users' messages.
  std::atomic<uint64_t> message_balance_ = 0;
  std::optional<DesertionWatch> watch_;  // on a device
};

}  // namespace anynpu::group
