// The primitive under the collectives and the fused ops: one operation's steps through shared
// memory. In each step every rank fills a slot of its own, and may read the slots of the others.
//
//   Exchange exchange(op.comm, request_for(op), call);
//   for (int64_t step = 0; step < tiles + lag; ++step) {  // lag < kDepth
//     if (step < tiles) {
//       compute_tile(step, exchange.acquire());
//       exchange.publish();
//     }
//     if (step >= lag) {
//       reduce_tile(step - lag, exchange.read_all(step - lag));
//       exchange.release(step - lag);
//     }
//   }
//   exchange.finish();
//
// All ranks publish the same number of steps, and lay them out from values that all of them share.
// One thread at a time calls the methods; any thread may touch the slots in between. Every wait
// throws anynpu::Error at the call's deadline, on an interrupt, or when a peer fails or disagrees.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "anynpu/error.h"
#include "anynpu/plugin.h"

namespace anynpu::cpu {

class Bell;
class Peers;
struct Member;
struct Slot;

// What a rank asks for. It travels with step 0 and is checked before anything is read.
struct Request {
  uint64_t digest = 0;   // must be equal on all ranks
  uint64_t balance = 0;  // must sum to zero over the ranks
  uint64_t longest = 0;  // free for the operation: see Exchange::longest()
  double factor = 1;     // free for the operation: see Exchange::factors()
  // As "all_reduce SUM of 4 float32". Called only to report a failure.
  std::function<std::string()> describe;
};

// For the fused ops: compares kind, dtype, reduce op, chunks, M, and whichever of N and K must
// agree, plus any `layout` value that the caller's tiling depends on. `op` outlives the request.
Request request_for(const anynpu_op& op, uint64_t layout = 0);

int rank_of(const anynpu_comm* comm);
int size_of(const anynpu_comm* comm);

class Exchange {
 public:
  static constexpr size_t kSlotBytes = size_t{1} << 20;  // slots are aligned to 64 bytes
  static constexpr int64_t kDepth = 4;

  // Does not wait. Steps count from 0 in each exchange.
  Exchange(anynpu_comm* comm, Request request, const anynpu_call& call);
  // Without finish(), breaks the communicator, so that no peer waits for this rank.
  ~Exchange();
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;

  // This rank's slot for its next step s. Waits until every rank has released step s - kDepth.
  std::byte* acquire();
  // Shows the acquired slot to the peers.
  void publish();

  // Waits for one rank's slot, which may be this rank's own. Step 0 must have been published here.
  const std::byte* read(int rank, int64_t step);
  // Waits for all slots. The array, in rank order, lives until the next read_all().
  std::span<const void* const> read_all(int64_t step);
  // This rank reads nothing more of this step or of earlier ones.
  void release(int64_t step);

  // Releases everything. Compares the requests, even if no step was published or read.
  void finish();

  // In place of all steps: whether every rank offers this key before its next exchange. It takes
  // no step, so a rank that begins that exchange without offering notices nothing.
  bool offer(uint64_t key);

  // The largest of the requests' `longest`, and their factors. Both wait for step 0.
  uint64_t longest();
  std::span<const double> factors();

 private:
  void agree();
  [[noreturn]] void report_disagreement();
  [[noreturn]] void give_up(const Error& cause);
  [[nodiscard]] Slot& slot(int rank, int64_t step) const;
  [[nodiscard]] bool has_published(int rank, int64_t step) const;
  [[nodiscard]] std::optional<Error> find_departure(bool probe) const;
  template <typename Arrived>
  void wait_for(int rank, Bell Member::* bell, const Arrived& arrived);

  anynpu_comm& comm_;
  Peers& peers_;
  Request request_;
  const anynpu_call& call_;
  uint64_t first_;  // step 0, as the communicator counts steps
  int64_t published_ = 0;
  uint64_t longest_ = 0;
  bool agreed_ = false;
  bool finished_ = false;
};

}  // namespace anynpu::cpu
