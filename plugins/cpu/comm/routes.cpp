#include "plugins/cpu/comm/routes.h"

#include <algorithm>
#include <ranges>

#include "anynpu/plugin_support.h"
#include "plugins/cpu/comm/digest.h"

namespace anynpu::cpu {
namespace {

// An older host's collective ends before the field.
const char* detail_of(const Collective& collective) {
  const bool has_field = support::host == nullptr || support::host->abi_minor >= 2;
  return has_field && collective.kind != ANYNPU_BARRIER ? collective.detail : nullptr;
}

// The hash tells apart two details that differ only after the cut.
std::string shortened(std::string_view detail) {
  constexpr size_t kLongest = 200;
  if (detail.size() <= kLongest) return std::string(detail);
  return std::format("{}... (hash {:016x})", detail.substr(0, kLongest), digest_of_text(detail));
}

}  // namespace

Routes::Routes(const Collective& collective, const Peers& peers)
    : collective_(collective),
      peers_(peers),
      element_(anynpu::size_of(collective.dtype)),
      is_root_(collective.root == peers.rank()) {
  if (collective.root < 0 || collective.root >= peers.size()) {
    fail(ANYNPU_INVALID_ARGUMENT, "root is {}; expected 0 to {}", collective.root,
         peers.size() - 1);
  }
}

Bytes Routes::bytes_of(const Span& span) const {
  return {static_cast<std::byte*>(span.data), span.count * element_};
}

bool Routes::deals() const {
  const anynpu_collective_kind kind = collective_.kind;
  return kind == ANYNPU_SCATTER || kind == ANYNPU_REDUCE_SCATTER || kind == ANYNPU_ALL_TO_ALL;
}

Bytes Routes::to(int rank) const {
  const Collective& c = collective_;
  switch (c.kind) {
    case ANYNPU_BARRIER:
      return {};
    case ANYNPU_BROADCAST:
      return is_root_ ? bytes_of(*c.recv) : Bytes();
    case ANYNPU_REDUCE:
    case ANYNPU_GATHER:
      return rank == c.root ? bytes_of(*c.send) : Bytes();
    case ANYNPU_SCATTER:
      return is_root_ ? bytes_of(c.send[rank]) : Bytes();
    default:
      return bytes_of(c.send[deals() ? rank : 0]);
  }
}

Bytes Routes::from(int rank) const {
  const Collective& c = collective_;
  switch (c.kind) {
    case ANYNPU_BARRIER:
      return {};
    case ANYNPU_BROADCAST:
    case ANYNPU_SCATTER:
      return rank == c.root ? bytes_of(*c.recv) : Bytes();
    case ANYNPU_REDUCE:
      return is_root_ ? bytes_of(*c.recv) : Bytes();
    case ANYNPU_GATHER:
      return is_root_ ? bytes_of(c.recv[rank]) : Bytes();
    default:
      return bytes_of(c.recv[reduces(c.kind) ? 0 : rank]);
  }
}

// A sender adds a term for each part and its receiver takes the same term away. So one number per
// rank shows all of them whether every length matches.
Request Routes::request() const {
  const Collective& c = collective_;
  Request request{
      .digest = c.kind == ANYNPU_BARRIER ? 0 : digest_of(c.kind, c.dtype, c.reduce, c.root),
      .factor = c.factor,
      .describe = [this] { return describe(); }};
  if (const char* detail = detail_of(c)) request.digest ^= digest_of_text(detail);
  const uint64_t me = peers_.rank();
  for (uint64_t rank = 0; rank < static_cast<uint64_t>(peers_.size()); ++rank) {
    const uint64_t sent = to(rank).size();
    request.balance += digest_of((me << 32) | rank, sent);
    request.balance -= digest_of((rank << 32) | me, from(rank).size());
    request.longest = std::max(request.longest, sent);
  }
  return request;
}

std::string Routes::describe() const {
  const Collective& c = collective_;
  std::string text(name_of(c.kind));
  if (c.kind == ANYNPU_BARRIER) return text;
  if (reduces(c.kind)) text += std::format(" {}", name_of(c.reduce));
  text += std::format(" of {}", name_of(c.dtype));

  const auto counts = [&](const Span* spans) {
    return join(std::span(spans, peers_.size()) | std::views::transform(&Span::count));
  };
  const bool sends_one = !deals() && c.kind != ANYNPU_BROADCAST;
  if (c.kind != ANYNPU_ALL_TO_ALL)
    text += std::format("[{}]", (sends_one ? c.send : c.recv)->count);
  if (const char* detail = detail_of(c)) text += std::format(" ({})", shortened(detail));
  if (c.kind == ANYNPU_BROADCAST || c.kind == ANYNPU_SCATTER || c.kind == ANYNPU_REDUCE ||
      c.kind == ANYNPU_GATHER) {
    text += std::format(" with root {}", peers_.label(c.root));
  }
  if (deals() && (is_root_ || c.kind != ANYNPU_SCATTER)) {
    text += std::format(" from parts [{}]", counts(c.send));
  }
  if (c.kind == ANYNPU_ALL_GATHER || c.kind == ANYNPU_ALL_TO_ALL ||
      (c.kind == ANYNPU_GATHER && is_root_)) {
    text += std::format(" into parts [{}]", counts(c.recv));
  }
  return text;
}

}  // namespace anynpu::cpu
