// Turns one call of a device group into launches on its communicator.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "group/device/call_comparer.h"
#include "group/fused.h"
#include "group/staged_engine.h"

namespace anynpu::group {

// What the plugin lacks is composed, in compositions.cpp and fused.cpp. Routes depend only on what
// is equal on all ranks. One call at a time.
class CallLauncher final : public CollectiveRunner {
 public:
  CallLauncher(const Plugin& plugin, int device, anynpu_comm* comm, std::shared_ptr<Engine> host);

  // One byte for each kind of call. All ranks must keep only what every rank has.
  [[nodiscard]] std::span<uint8_t> capabilities() { return supported_; }
  [[nodiscard]] const std::shared_ptr<GroupHealth>& health() const { return health_; }
  [[nodiscard]] Communicator& communicator() const { return *communicator_; }

  // Whether this rank could leave the call to the plugin. For a fused op, launching it then waits
  // to hear whether all ranks could.
  [[nodiscard]] bool is_supported(const Collective& c, const Context& context) const;
  [[nodiscard]] bool is_supported(const Op& op, const Context& context) const;

  Route launch_call(const Collective& collective, const Context& context);
  Route launch_call(const Op& op, const Context& context);
  bool offer(uint64_t key, const Context& context);

  // A step of the current call.
  Route run(const Collective& c, const Context& context) override;
  void abort(const std::string& reason) noexcept override;

 private:
  static size_t index_of(anynpu_collective_kind kind, anynpu_dtype dtype, anynpu_reduce_op reduce,
                         bool uneven);
  [[nodiscard]] bool supports(const Collective& c, bool uneven) const;
  [[nodiscard]] bool supports(const Collective& c) const;
  [[nodiscard]] bool needs_copy(const Op& op, size_t input) const;

  void begin_call(std::string_view name, CallComparer::Submission call, const Context& context);
  // Gives the call a place on the stream, and so a deadline, if it has none yet.
  void track_call(const Context& context);
  void enqueue(const Context& context, const Communicator::Enqueue& enqueue);
  void launch(const Collective& c, const Context& context);
  Route launch_natively(const Op& op, const Context& context);
  // Waits until the host engine is free for this call's data.
  StagedEngine& staged(const Context& context);

  // Compositions.
  void launch_packed(const Collective& c, const Context& context);
  Route barrier(const Context& context);
  Route move(const Collective& c, const Context& context);
  Route reduce(const Collective& c, const Context& context);
  Route reduce_by_sum(CollectiveCopy piece, const Context& context);
  Route reduce_by_moving(const CollectiveCopy& piece, std::span<const double> factors,
                         const Context& context);

  const Plugin& plugin_;
  std::shared_ptr<GroupHealth> health_;
  StagedEngine staged_;
  FusedComposer fused_{*this};
  std::shared_ptr<Communicator> communicator_;
  CallComparer comparer_;
  std::vector<uint8_t> supported_;  // by index_of()
  WorkTracker::TrackedCall call_;
  bool is_call_tracked_ = false;
};

// Notes what the call reads and writes on this rank.
void declare_memory(const Collective& c, const Place& place, WorkTracker::Launch& launch);
void declare_memory(const Op& op, const Place& place, WorkTracker::Launch& launch);

}  // namespace anynpu::group
