// How every call between islands starts: each rank gets a header from each other one, with its
// signature and, if it is small, its data. Only each island's first rank, its leader, uses the
// transport for this.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "group/islands/phases.h"

namespace anynpu::group {

class HeaderExchange {
 public:
  HeaderExchange(const IslandLayout& layout, PeerMonitor& monitor);

  // How much data a header holds.
  [[nodiscard]] size_t capacity() const { return header_bytes_ - kDataOffset; }
  // Where to put it before exchange().
  [[nodiscard]] std::byte* own_data() { return header(next_, layout_.rank()) + kDataOffset; }

  // Returns all ranks' signatures. The first `data_bytes` of this rank's data go with its own.
  // If others offer to fuse and this rank does not, it waits for the calls that they make next.
  std::vector<Signature> exchange(const Signature& mine, size_t data_bytes,
                                  const IslandCall& island_call);
  // Valid until the next exchange.
  [[nodiscard]] std::byte* data_of(int rank) { return header(1 - next_, rank) + kDataOffset; }

 private:
  static constexpr size_t kDataOffset = round_up(sizeof(Signature), 16);

  [[nodiscard]] std::byte* header(int table, int rank) {
    return &tables_[table][position_[rank] * header_bytes_];
  }
  [[nodiscard]] bool is_leader() const { return layout_.local_members()[0] == layout_.rank(); }
  std::vector<Transfer> listen(int table);
  std::vector<Signature> exchange_once(const Signature& mine, size_t data_bytes,
                                       const IslandCall& island_call);

  const IslandLayout& layout_;
  PeerMonitor& monitor_;
  size_t header_bytes_;
  std::vector<size_t> position_;  // by rank; each island's headers are together
  // Tables of all headers. Exchanges use them in turn, so that the next one's receives are always
  // waiting.
  std::array<std::vector<std::byte>, 2> tables_;
  int next_ = 0;
  std::vector<Transfer> listening_;
};

}  // namespace anynpu::group
