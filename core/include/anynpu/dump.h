// Records ops and collectives for replay. docs/dump.md gives the format.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "anynpu/config.h"
#include "anynpu/runtime.h"
#include "anynpu/stats.h"
#include "anynpu/types.h"

namespace anynpu {

// Until stop_dump(), this dump takes the place of the config's or of an earlier one. With
// no config, nothing is dumped meanwhile.
void start_dump(const std::optional<DumpConfig>& config);
void stop_dump();
bool is_dumping();

// Names the folder of dumps that have not yet written. The default is $RANK, or 0.
void set_dump_rank(int rank);

// Which call of which group this is, so that replay can match it with the peers' records.
struct GroupCall {
  uint64_t group = 0;     // random, and equal on all ranks
  uint64_t sequence = 0;  // counts the group's run() calls
  int rank = 0;
  std::span<const int> labels;  // one per rank
};

// Made before a checked call runs, and finished after. Only the device's own errors are thrown.
class Recording {
 public:
  Recording(const Op& op, const Context& context, const GroupCall& call = {}) {
    if (wanted.load(std::memory_order_relaxed)) begin(op, context, call);
  }
  Recording(const Collective& collective, const Context& context, const GroupCall& call) {
    if (wanted.load(std::memory_order_relaxed)) begin(collective, context, call);
  }

  void finish(Route route) {
    if (pending_) end(route);
  }

  // Makes the next call look at the config's dump section again.
  static void config_changed();
  // False once it is known that no dump is running.
  static std::atomic<bool> wanted;

 private:
  struct Pending;

  void begin(const Op& op, const Context& context, const GroupCall& call);
  void begin(const Collective& collective, const Context& context, const GroupCall& call);
  void end(Route route);

  std::shared_ptr<Pending> pending_;
};

}  // namespace anynpu
