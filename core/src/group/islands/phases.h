// The steps that collectives between islands are made of.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "group/islands/island_layout.h"
#include "group/islands/peer_monitor.h"

namespace anynpu::group {

// What the steps of one call between islands share.
struct IslandCall {
  // Runs a collective among the island's ranks.
  void run_locally(const Collective& collective) const;

  const IslandLayout& layout;
  Engine& local;
  PeerMonitor& monitor;
  const Context& context;
};

// Making a phase starts its receives, which is safe before the ranks have compared their calls;
// send() comes after. All ranks call the methods of their phases in the same order.
class Phase {
 public:
  Phase(const Phase&) = delete;
  Phase& operator=(const Phase&) = delete;
  virtual ~Phase() = default;

  virtual void send() = 0;
  virtual void finish() = 0;

 protected:
  Phase() = default;
};

// Each island reduces every part, and sends the result once, to the part's rank. `factors` are read
// by send(), and are one per rank for PREMUL_SUM.
std::unique_ptr<Phase> reduce_scatter_phase(const IslandCall& island_call, int channel,
                                            CollectiveCopy call,
                                            const std::vector<double>& factors);
// Each part goes once to each island, and is passed on there.
std::unique_ptr<Phase> all_gather_phase(const IslandCall& island_call, int channel,
                                        CollectiveCopy call);
// Down a binary tree of islands.
std::unique_ptr<Phase> broadcast_phase(const IslandCall& island_call, int channel,
                                       CollectiveCopy call);
// Gather, scatter and all-to-all, straight from rank to rank. Between islands it leaves out the
// parts of up to `skipped_bytes`.
std::unique_ptr<Phase> pairwise_phase(const IslandCall& island_call, int channel,
                                      CollectiveCopy call, size_t skipped_bytes = 0);

}  // namespace anynpu::group
