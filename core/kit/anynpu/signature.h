// A call in a few fixed bytes, which ranks compare to find out whether they disagree. Header-only.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "anynpu/collective_parts.h"
#include "anynpu/peer_errors.h"

namespace anynpu {

// A 64-bit hash of a few integers, mixed well enough that sums of hashes do not collide either.
template <typename... Values>
constexpr uint64_t digest_of(Values... values) {
  uint64_t hash = 0;
  for (const uint64_t value : {static_cast<uint64_t>(values)...}) {
    hash += value + 0x9E3779B97F4A7C15;  // SplitMix64's constants
    hash = (hash ^ (hash >> 30)) * 0xBF58476D1CE4E5B9;
    hash = (hash ^ (hash >> 27)) * 0x94D049BB133111EB;
    hash ^= hash >> 31;
  }
  return hash;
}

struct Signature {
  enum class Family : int32_t { kCollective, kFused, kSend, kRecv, kOffer, kNewGroup };

  // Equal on all ranks.
  struct Common {
    Family family = Family::kCollective;
    int32_t kind = 0;
    anynpu_dtype dtype = ANYNPU_UINT8;
    anynpu_reduce_op reduce = ANYNPU_SUM;
    int64_t root = 0;                // or a message's peer
    std::array<int64_t, 2> sizes{};  // elements; a fused op's rows and columns; a message's tag
    int64_t chunks = 0;              // of a fused op whose ranks do not wait for each other
    uint64_t splits = 0;             // a hash of the parts' lengths, if they differ
    uint64_t detail = 0;             // a hash of the collective's detail, or an offer's key

    bool operator==(const Common&) const = default;
    [[nodiscard]] uint64_t digest() const {
      return digest_of(family, kind, dtype, reduce, root, sizes[0], sizes[1], chunks, splits,
                       detail);
    }
  } common;

  // For the pairwise kinds: the elements that this rank sends and receives.
  int64_t sent = 0;
  int64_t received = 0;
  // A part's sender adds a hash of its length and its receiver subtracts it. So the ranks' balances
  // sum to 0 if both ends of every part agree.
  uint64_t balance = 0;
  // Free for ranks to tell each other what they can do.
  std::array<uint64_t, 3> notes{};
  // The start of the detail, for errors. It ends with a zero unless it was cut short.
  std::array<char, 56> detail_text{};
};

inline Signature signature_of(const Collective& c, const Place& place) {
  Signature signature{.common = {.kind = c.kind}};
  if (c.kind == ANYNPU_BARRIER) return signature;
  auto& call = signature.common;
  call.dtype = c.dtype;
  if (reduces(c.kind)) call.reduce = c.reduce;
  if (has_root(c.kind)) call.root = c.root;
  if (c.detail != nullptr) {
    const std::string_view detail = c.detail;
    for (const unsigned char character : detail) call.detail = digest_of(call.detail + character);
    call.detail |= 1U;  // 0 stands for no detail
    detail.copy(signature.detail_text.data(), signature.detail_text.size());
  }
  const auto parts = common_parts(c, place);
  call.sizes[0] = static_cast<int64_t>(total_count(parts));
  if (is_uneven(parts)) {
    for (const Span& part : parts) call.splits = digest_of(call.splits, part.count);
  }
  if (!is_pairwise(c.kind)) return signature;
  for (int peer = 0; peer < place.size(); ++peer) {
    if (const Span* part = part_for(c, place.rank, peer)) {
      signature.sent += static_cast<int64_t>(part->count);
      signature.balance += digest_of(place.rank, peer, part->count);
    }
    if (const Span* part = part_from(c, place.rank, peer)) {
      signature.received += static_cast<int64_t>(part->count);
      signature.balance -= digest_of(peer, place.rank, part->count);
    }
  }
  return signature;
}

inline Signature signature_of(const Op& op) {
  const Tensor& x = op.inputs[0];
  const bool gathers = op.kind == ANYNPU_OP_ALL_GATHER_MATMUL;
  return {.common = {.family = Signature::Family::kFused,
                     .kind = op.kind,
                     .dtype = x.dtype,
                     .reduce = gathers ? ANYNPU_SUM : op.reduce,
                     .sizes = {x.shape[0], gathers ? x.shape[1] : op.inputs[1].shape[1]}}};
}

inline Signature signature_of(const Message& message) {
  using enum Signature::Family;
  return {.common = {.family = message.is_send != 0 ? kSend : kRecv,
                     .dtype = message.dtype,
                     .root = message.peer,
                     .sizes = {static_cast<int64_t>(message.buffer.count), message.tag}}};
}

inline Signature signature_of_offer(uint64_t key) {
  return {.common = {.family = Signature::Family::kOffer, .detail = key}};
}

// The hash tells apart two details that differ only after the cut.
inline std::string describe_detail(const Signature& signature) {
  const auto& text = signature.detail_text;
  if (text.back() == '\0') return text.data();
  return std::format("{}... (hash {:016x})", std::string_view(text.data(), text.size()),
                     signature.common.detail);
}

inline std::string describe_collective(const Signature& signature, const Place& place) {
  const auto& call = signature.common;
  const auto kind = static_cast<anynpu_collective_kind>(call.kind);
  if (kind == ANYNPU_BARRIER) return "barrier()";
  std::string text = std::format("{}({}", name_of(kind), name_of(call.dtype));
  text += is_pairwise(kind)
              ? std::format(", {} out, {} in", signature.sent, signature.received)
              : std::format("[{}]{}", call.sizes[0], call.splits != 0 ? " in uneven parts" : "");
  if (reduces(kind)) text += std::format(", {}", name_of(call.reduce));
  if (has_root(kind)) text += std::format(", root {}", place.labels.at(call.root));
  if (call.detail != 0) text += ", " + describe_detail(signature);
  return text + ")";
}

// As "all_reduce(float32[8], SUM)" or "all_reduce(float32[5], SUM, sizes [2, 3])".
inline std::string describe(const Signature& signature, const Place& place) {
  using enum Signature::Family;
  const auto& call = signature.common;
  if (call.family == kNewGroup) return "creating a group";
  if (call.family == kOffer) return "an offer to fuse";
  if (call.family == kCollective) return describe_collective(signature, place);
  if (call.family == kFused) {
    const auto kind = static_cast<anynpu_op_kind>(call.kind);
    const bool gathers = kind == ANYNPU_OP_ALL_GATHER_MATMUL;
    return std::format("{}({}, M={}, {}={}{}{}{})", name_of(kind), name_of(call.dtype),
                       call.sizes[0], gathers ? 'K' : 'N', call.sizes[1], gathers ? "" : ", ",
                       gathers ? "" : name_of(call.reduce),
                       call.chunks != 0 ? std::format(", chunks={}", call.chunks) : "");
  }
  const bool sends = call.family == kSend;
  return std::format("{}({}[{}], {} {}, tag {})", sends ? "send" : "recv", name_of(call.dtype),
                     call.sizes[0], sends ? "to" : "from", name_rank(call.root, place),
                     call.sizes[1]);
}

// Lists each distinct text once, with the ranks that gave it.
[[noreturn]] inline void fail_with_requests(const std::vector<std::string>& requests,
                                            const Place& place) {
  std::vector<std::pair<std::string, std::vector<int>>> groups;
  for (int rank = 0; rank < place.size(); ++rank) {
    auto found = std::ranges::find(groups, requests[rank], &decltype(groups)::value_type::first);
    if (found == groups.end()) found = groups.insert(found, {requests[rank], {}});
    found->second.push_back(rank);
  }
  std::string text;
  for (const auto& [request, ranks] : groups) {
    text += std::format("{}{} asked for {}", text.empty() ? "" : "; ", name_ranks(ranks, place),
                        request);
  }
  fail(ANYNPU_MISMATCH, "the ranks disagree: {}", text);
}

// Throws ANYNPU_MISMATCH, saying who asked for what, unless the ranks asked for the same.
inline void check_same_call(std::span<const Signature> all, const Place& place) {
  const auto is_like_first = [&](const Signature& signature) {
    auto call = signature.common;
    call.splits = all[0].common.splits;  // left to fail_lengths(), which can show them
    return call == all[0].common;
  };
  if (std::ranges::all_of(all, is_like_first)) return;
  std::vector<std::string> requests;
  for (const Signature& signature : all) requests.push_back(describe(signature, place));
  fail_with_requests(requests, place);
}

// Whether all ranks agree on the parts' lengths; if not, they exchange their lengths_of() to find
// out where.
inline bool lengths_agree(std::span<const Signature> all) {
  uint64_t balance = 0;
  for (const Signature& signature : all) {
    if (signature.common.splits != all[0].common.splits) return false;
    balance += signature.balance;
  }
  return balance == 0;
}

// One length for each peer, then one from each peer.
inline std::vector<int64_t> lengths_of(const Collective& c, const Place& place) {
  std::vector<int64_t> lengths(2 * place.labels.size());
  for (int peer = 0; peer < place.size(); ++peer) {
    const Span* in = part_from(c, place.rank, peer);
    // An all_gather's lengths are those of the parts that it receives.
    const Span* out = c.kind == ANYNPU_ALL_GATHER ? in : part_for(c, place.rank, peer);
    if (out != nullptr) lengths[peer] = static_cast<int64_t>(out->count);
    if (in != nullptr) lengths[place.size() + peer] = static_cast<int64_t>(in->count);
  }
  return lengths;
}

[[noreturn]] inline void fail_lengths(const Collective& c, std::span<const int64_t> all_lengths,
                                      const Place& place) {
  const size_t size = place.size();
  const auto row = [&](size_t rank) { return all_lengths.subspan(2 * size * rank, 2 * size); };
  std::vector<std::string> requests;
  for (size_t from = 0; from < size; ++from) {
    requests.push_back(
        std::format("{} in parts of [{}]", name_of(c.kind), join(row(from).first(size))));
    for (size_t to = 0; to < size && is_pairwise(c.kind); ++to) {
      if (row(from)[to] == row(to)[size + from]) continue;
      fail(
          ANYNPU_MISMATCH,
          "the ranks disagree: in {0}, rank {1} sends {2}[{3}] to rank {4}, which expects {2}[{5}]",
          name_of(c.kind), place.labels[from], name_of(c.dtype), row(from)[to], place.labels[to],
          row(to)[size + from]);
    }
  }
  fail_with_requests(requests, place);
}

}  // namespace anynpu
