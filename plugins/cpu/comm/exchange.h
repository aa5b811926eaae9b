// The primitive under the collectives and the fused ops: one operation's steps through shared
// memory. In each step every rank fills a slot of its own, and may read the slots of the others.
//
//   Exchange exchange(op, call);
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
#include <optional>
#include <span>

#include "anynpu/signature.h"

namespace anynpu::cpu {

class SharedCondition;
class Peers;
struct Member;
struct ExchangeSlot;

int rank_of(const anynpu_comm* comm);
int size_of(const anynpu_comm* comm);

class Exchange {
 public:
  static constexpr size_t kSlotBytes = size_t{1} << 20;  // slots are aligned to 64 bytes
  static constexpr int64_t kDepth = 4;

  // None of these waits. The call's signature travels with step 0, and is compared before anything
  // is read. Steps count from 0 in each exchange.
  Exchange(anynpu_comm* comm, const Signature& signature, const anynpu_call& call);
  Exchange(anynpu_comm* comm, const Collective& collective, const anynpu_call& call);
  Exchange(const Op& op, const anynpu_call& call);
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

  // Releases everything. Compares the signatures, even if no step was published or read.
  void finish();

  // In place of all steps: whether every rank offers this key before its next exchange. It takes
  // no step, so a rank that begins that exchange without offering notices nothing.
  bool offer(uint64_t key);

  // Of a collective: the bytes of the longest part that any rank sends, and each rank's factor.
  // Both wait for step 0.
  uint64_t longest();
  std::span<const double> factors();

 private:
  void agree();
  [[noreturn]] void report_disagreement();
  [[nodiscard]] std::string describe_call() const;
  [[noreturn]] void give_up(const Error& cause);
  [[nodiscard]] ExchangeSlot& slot(int rank, int64_t step) const;
  [[nodiscard]] bool has_published(int rank, int64_t step) const;
  [[nodiscard]] std::optional<Error> find_departure(bool probe) const;
  template <typename Arrived>
  void wait_for(int rank, SharedCondition Member::* condition, const Arrived& arrived);

  anynpu_comm& comm_;
  Peers& peers_;
  Signature signature_;
  uint64_t digest_ = 0;
  const Collective* collective_ = nullptr;
  const anynpu_call& call_;
  uint64_t first_;  // step 0, as the communicator counts steps
  int64_t published_ = 0;
  uint64_t longest_ = 0;
  bool agreed_ = false;
  bool finished_ = false;
};

}  // namespace anynpu::cpu
