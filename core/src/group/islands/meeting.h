// How every call between islands starts: each rank gets a card from each other one, with its
// signature and, if it is small, its data. One rank speaks for each island.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "group/islands/phases.h"

namespace anynpu::group {

class Meeting {
 public:
  Meeting(const Layout& layout, Link& link);

  // How much data a card holds.
  [[nodiscard]] size_t capacity() const { return card_bytes_ - kDataOffset; }
  // Where to put it before hold().
  [[nodiscard]] std::byte* own_data() { return card(next_, layout_.rank()) + kDataOffset; }

  // Returns all ranks' signatures. The first `data_bytes` of this rank's data go with its own.
  // If others offer to fuse and this rank does not, it waits for the calls that they make next.
  std::vector<Signature> hold(const Signature& mine, size_t data_bytes, const Voyage& voyage);
  // Valid until the next meeting.
  [[nodiscard]] std::byte* data_of(int rank) { return card(1 - next_, rank) + kDataOffset; }

 private:
  static constexpr size_t kDataOffset = round_up(sizeof(Signature), 16);

  [[nodiscard]] std::byte* card(int table, int rank) {
    return &tables_[table][position_[rank] * card_bytes_];
  }
  [[nodiscard]] bool is_speaker() const { return layout_.mates()[0] == layout_.rank(); }
  std::vector<Transfer> listen(int table);
  std::vector<Signature> exchange_cards(const Signature& mine, size_t data_bytes,
                                        const Voyage& voyage);

  const Layout& layout_;
  Link& link_;
  size_t card_bytes_;
  std::vector<size_t> position_;  // by rank; each island's cards are together
  // Meetings use them in turn, so that the next one's receives are always waiting.
  std::array<std::vector<std::byte>, 2> tables_;
  int next_ = 0;
  std::vector<Transfer> listening_;
};

}  // namespace anynpu::group
