// A communicator's shared memory. It is a nameless file, so it goes when its last user does.
// It starts as zeros, and a page costs memory only once it has been touched.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "plugins/cpu/comm/exchange.h"
#include "plugins/cpu/comm/posix.h"
#include "plugins/cpu/comm/shared_condition.h"

namespace anynpu::cpu {

// Values with different writers lie this far apart, because CPUs fetch cache lines in pairs.
inline constexpr size_t kLinePairBytes = 128;
static_assert(std::atomic<uint64_t>::is_always_lock_free);

enum class Presence : uint32_t { kJoining, kPresent, kLeft, kFailed };

using SharedText = std::array<char, 1024>;

struct ExchangeSlot {
  alignas(kLinePairBytes) std::atomic<uint64_t> published;  // the step that it holds, plus 1
  // What the ranks compare and share, in an exchange's first step.
  uint64_t digest;
  uint64_t balance;
  uint64_t longest;
  double factor;
  alignas(64) std::array<std::byte, Exchange::kSlotBytes> data;
};

// One rank's part. Only that rank writes to it, except for the conditions and `message_events`.
struct Member {
  alignas(kLinePairBytes) std::atomic<Presence> presence;
  std::atomic<int32_t> cpu;         // where it last ran
  std::atomic<bool> has_signature;  // its first slot explains a disagreement
  SharedCondition on_publish;
  SharedCondition on_release;
  SharedCondition on_message;

  alignas(kLinePairBytes) std::atomic<uint64_t> released;  // it reads no step below this
  std::atomic<uint64_t> finished;                          // where its last finished exchange ends
  std::atomic<uint64_t> offered;    // the step before which it last offered, plus 1
  std::atomic<uint64_t> offer_key;  // written before `offered`

  alignas(kLinePairBytes) std::atomic<uint64_t> message_events;  // other than new packets

  alignas(kLinePairBytes) anynpu_status failure_status;  // both are written before kFailed
  SharedText failure;
  std::array<uint64_t, 16> allowed_cpus;

  std::array<ExchangeSlot, Exchange::kDepth> slots;
};

// Counts the bytes that have gone through the ring of one sender and receiver, which follows it.
struct RingCounters {
  alignas(kLinePairBytes) std::atomic<uint64_t> written;
  alignas(kLinePairBytes) std::atomic<uint64_t> consumed;
};

// A process must open a segment only once: closing any descriptor of it drops the process's locks.
class SharedSegment {
 public:
  static constexpr int kMaxRanks = 1024;

  explicit SharedSegment(int ranks);
  SharedSegment(int ranks, FileDescriptor file);
  ~SharedSegment();
  SharedSegment(const SharedSegment&) = delete;
  SharedSegment& operator=(const SharedSegment&) = delete;

  [[nodiscard]] int ranks() const { return ranks_; }
  [[nodiscard]] int file() const { return file_.get(); }
  [[nodiscard]] Member& member(int rank) const { return static_cast<Member*>(base_)[rank]; }
  [[nodiscard]] RingCounters& ring(int from, int to) const;
  [[nodiscard]] size_t ring_bytes() const { return ring_bytes_; }  // a power of two

  // A rank shows that it lives by a record lock. The kernel drops the lock when the process ends,
  // before it is a zombie; forked children do not inherit it; and it works across PID namespaces.
  void hold(int rank);
  [[nodiscard]] bool is_held(int rank) const;

 private:
  [[nodiscard]] size_t bytes() const;
  void map();

  static constexpr size_t kRingBytesPerRank = size_t{4} << 20;
  static constexpr size_t kLargestRing = size_t{1} << 20;

  int ranks_;
  size_t ring_bytes_ = std::min(std::bit_floor(kRingBytesPerRank / ranks_), kLargestRing);
  FileDescriptor file_;
  void* base_ = nullptr;
  // A process's own locks never conflict with it, so it can't find them by trying.
  std::vector<std::atomic<bool>> held_here_ = std::vector<std::atomic<bool>>(ranks_);
};

}  // namespace anynpu::cpu
