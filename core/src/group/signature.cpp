#include "group/signature.h"

#include <algorithm>
#include <boost/container_hash/hash.hpp>
#include <format>
#include <utility>

namespace anynpu::group {
namespace {

using Family = Signature::Family;

// The hash tells apart two details that differ only after the cut.
std::string describe_detail(const Signature& signature) {
  const auto& text = signature.detail_text;
  if (text.back() == '\0') return text.data();
  return std::format("{}... (hash {:016x})", std::string_view(text.data(), text.size()),
                     signature.common.detail);
}

std::string describe_collective(const Signature& signature, const Place& place) {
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

// Lists each distinct text once, with the ranks that gave it.
[[noreturn]] void fail_with_requests(const std::vector<std::string>& requests, const Place& place) {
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

}  // namespace

uint64_t pair_hash(int from, int to, uint64_t count) {
  return boost::hash_value(std::tuple(from, to, count));
}

Signature signature_of(const Collective& c, const Place& place) {
  Signature signature{.common = {.kind = c.kind}};
  if (c.kind == ANYNPU_BARRIER) return signature;
  auto& call = signature.common;
  call.dtype = c.dtype;
  if (reduces(c.kind)) call.reduce = c.reduce;
  if (has_root(c.kind)) call.root = c.root;
  if (c.detail != nullptr) {
    const std::string_view detail = c.detail;
    call.detail = boost::hash_value(detail) | 1U;  // 0 stands for no detail
    detail.copy(signature.detail_text.data(), signature.detail_text.size());
  }
  const auto parts = common_parts(c, place);
  call.sizes[0] = static_cast<int64_t>(total_count(parts));
  if (is_uneven(parts)) {
    for (const Span& part : parts) boost::hash_combine(call.splits, part.count);
  }
  if (!is_pairwise(c.kind)) return signature;
  for (int peer = 0; peer < place.size(); ++peer) {
    if (const Span* part = part_for(c, place.rank, peer)) {
      signature.sent += static_cast<int64_t>(part->count);
      signature.balance += pair_hash(place.rank, peer, part->count);
    }
    if (const Span* part = part_from(c, place.rank, peer)) {
      signature.received += static_cast<int64_t>(part->count);
      signature.balance -= pair_hash(peer, place.rank, part->count);
    }
  }
  return signature;
}

Signature signature_of(const Op& op) {
  const Tensor& x = op.inputs[0];
  const bool gathers = op.kind == ANYNPU_OP_ALL_GATHER_MATMUL;
  return {.common = {.family = Family::kFused,
                     .kind = op.kind,
                     .dtype = x.dtype,
                     .reduce = gathers ? ANYNPU_SUM : op.reduce,
                     .sizes = {x.shape[0], gathers ? x.shape[1] : op.inputs[1].shape[1]}}};
}

Signature signature_of(const Message& message) {
  return {.common = {.family = message.is_send != 0 ? Family::kSend : Family::kRecv,
                     .dtype = message.dtype,
                     .root = message.peer,
                     .sizes = {static_cast<int64_t>(message.buffer.count), message.tag}}};
}

Signature signature_of_offer(uint64_t key) {
  return {.common = {.family = Family::kOffer, .detail = key}};
}

std::string describe(const Signature& signature, const Place& place) {
  const auto& call = signature.common;
  if (call.family == Family::kOffer) return "an offer to fuse";
  if (call.family == Family::kCollective) return describe_collective(signature, place);
  if (call.family == Family::kFused) {
    const auto kind = static_cast<anynpu_op_kind>(call.kind);
    const bool gathers = kind == ANYNPU_OP_ALL_GATHER_MATMUL;
    return std::format("{}({}, M={}, {}={}{}{}{})", name_of(kind), name_of(call.dtype),
                       call.sizes[0], gathers ? 'K' : 'N', call.sizes[1], gathers ? "" : ", ",
                       gathers ? "" : name_of(call.reduce),
                       call.chunks != 0 ? std::format(", chunks={}", call.chunks) : "");
  }
  const bool sends = call.family == Family::kSend;
  return std::format(
      "{}({}[{}], {} {}, tag {})", sends ? "send" : "recv", name_of(call.dtype), call.sizes[0],
      sends ? "to" : "from",
      call.root == ANYNPU_ANY_SOURCE ? "any rank" : std::format("rank {}", place.labels[call.root]),
      call.sizes[1]);
}

std::string name_ranks(std::span<const int> ranks, const Place& place) {
  std::vector<int> labels;
  for (const int rank : ranks) labels.push_back(place.labels[rank]);
  return std::format("rank{} {}", ranks.size() == 1 ? "" : "s", join(labels));
}

void check_same_call(std::span<const Signature> all, const Place& place) {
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

bool lengths_agree(std::span<const Signature> all) {
  uint64_t balance = 0;
  for (const Signature& signature : all) {
    if (signature.common.splits != all[0].common.splits) return false;
    balance += signature.balance;
  }
  return balance == 0;
}

// One length for each peer, then one from each peer.
std::vector<int64_t> lengths_of(const Collective& c, const Place& place) {
  std::vector<int64_t> lengths(2 * place.labels.size());
  for (int peer = 0; peer < place.size(); ++peer) {
    const Span* out =
        is_pairwise(c.kind) ? part_for(c, place.rank, peer) : &common_parts(c, place)[peer];
    const Span* in = part_from(c, place.rank, peer);
    if (out != nullptr) lengths[peer] = static_cast<int64_t>(out->count);
    if (in != nullptr) lengths[place.size() + peer] = static_cast<int64_t>(in->count);
  }
  return lengths;
}

void fail_lengths(const Collective& c, std::span<const int64_t> all_lengths, const Place& place) {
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

void History::add(const Signature& signature) {
  const std::lock_guard lock(mutex_);
  ring_[count_++ % ring_.size()] = signature;
}

std::string History::text(const Place& place) const {
  const std::lock_guard lock(mutex_);
  std::string text =
      std::format("The last operations of rank {} in this group:", place.labels[place.rank]);
  for (uint64_t i = count_ - std::min<uint64_t>(count_, ring_.size()); i < count_; ++i) {
    text += std::format("\n  #{} {}", i + 1, describe(ring_[i % ring_.size()], place));
  }
  return text;
}

}  // namespace anynpu::group
