// A call in a few fixed bytes: what ranks compare, and what a rank remembers of its last calls.
#pragma once

#include <array>
#include <cstdint>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "anynpu/types.h"
#include "group/parts.h"

namespace anynpu::group {

struct Signature {
  enum class Family : int32_t { kCollective, kFused, kSend, kRecv, kOffer };

  // Equal on all ranks.
  struct Common {
    Family family = Family::kCollective;
    int32_t kind = 0;
    anynpu_dtype dtype = ANYNPU_UINT8;
    anynpu_reduce_op reduce = ANYNPU_SUM;
    int64_t root = 0;                // or a message's peer
    std::array<int64_t, 2> sizes{};  // elements; a fused op's rows and columns; a message's tag
    uint64_t splits = 0;             // a hash of the parts' lengths, if they differ
    uint64_t detail = 0;             // a hash of the collective's detail, or an offer's key
    bool operator==(const Common&) const = default;
  } common;

  // For the pairwise kinds: the elements that this rank sends and receives.
  int64_t sent = 0;
  int64_t received = 0;
  // Sums to 0 over the ranks if both ends of every part agree on its length.
  uint64_t balance = 0;
  // Free for ranks to tell each other what they can do.
  std::array<uint64_t, 3> notes{};
  // The start of the detail, for messages. It ends with a zero unless it was cut short.
  std::array<char, 56> detail_text{};
};

Signature signature_of(const Collective& collective, const Place& place);
Signature signature_of(const Op& op);
Signature signature_of(const Message& message);
Signature signature_of_offer(uint64_t key);

// What one end of a transfer adds to a balance, and the other subtracts.
uint64_t pair_hash(int from, int to, uint64_t count);

// As "all_reduce(float32[8], SUM)" or "all_reduce(float32[5], SUM, sizes [2, 3])".
std::string describe(const Signature& signature, const Place& place);
// As "rank 3" or "ranks 0, 2".
std::string name_ranks(std::span<const int> ranks, const Place& place);

// Throws ANYNPU_MISMATCH, saying who asked for what, unless the ranks asked for the same.
void check_same_call(std::span<const Signature> all, const Place& place);

// Whether all ranks agree on the parts' lengths; if not, they exchange their lengths_of() to find
// out where.
bool lengths_agree(std::span<const Signature> all);
std::vector<int64_t> lengths_of(const Collective& collective, const Place& place);
[[noreturn]] void fail_lengths(const Collective& collective, std::span<const int64_t> all_lengths,
                               const Place& place);

// A rank's last few calls. Thread-safe.
class History {
 public:
  void add(const Signature& signature);
  [[nodiscard]] std::string text(const Place& place) const;

 private:
  mutable std::mutex mutex_;
  std::array<Signature, 8> ring_;
  uint64_t count_ = 0;
};

}  // namespace anynpu::group
