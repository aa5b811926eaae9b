#include "group/islands/meeting.h"

#include <cstring>
#include <utility>

#include "group/islands/channels.h"

namespace anynpu::group {
namespace {

// Inside an island every meeting moves the whole table; a lone rank sends only what it has filled.
constexpr size_t kTableBytes = 20 << 10;
constexpr size_t kTableBytesOfLoneRanks = 132 << 10;

bool is_offer(const Signature& signature) {
  return signature.common.family == Signature::Family::kOffer;
}

}  // namespace

Meeting::Meeting(const Layout& layout, Link& link)
    : layout_(layout), link_(link), position_(layout.size()) {
  const size_t ranks = layout.size();
  const size_t budget = layout.islands().size() == ranks ? kTableBytesOfLoneRanks : kTableBytes;
  card_bytes_ = std::max(budget / ranks / 16 * 16, kDataOffset + 16);
  for (auto& table : tables_) table.resize(ranks * card_bytes_);
  for (size_t next = 0; const auto& members : layout.islands()) {
    for (const int rank : members) position_[rank] = next++;
  }
  listening_ = listen(next_);
}

std::vector<Transfer> Meeting::listen(int table) {
  std::vector<Transfer> transfers;
  for (const auto& members : layout_.islands()) {
    if (!is_speaker() || layout_.is_mate(members[0])) continue;
    transfers.push_back(link_.receive(members[0], kMeetingChannel,
                                      {card(table, members[0]), members.size() * card_bytes_}));
  }
  return transfers;
}

std::vector<Signature> Meeting::hold(const Signature& mine, size_t data_bytes,
                                     const Voyage& voyage) {
  std::vector<Signature> all = exchange_cards(mine, data_bytes, voyage);
  while (!is_offer(mine) && std::ranges::any_of(all, is_offer)) {
    std::memcpy(own_data(), data_of(layout_.rank()), data_bytes);
    all = exchange_cards(mine, data_bytes, voyage);
  }
  link_.note_all_arrived();
  return all;
}

std::vector<Signature> Meeting::exchange_cards(const Signature& mine, size_t data_bytes,
                                               const Voyage& voyage) {
  const int table = std::exchange(next_, 1 - next_);
  const std::vector<int>& mates = layout_.mates();
  std::memcpy(card(table, layout_.rank()), &mine, sizeof(mine));
  // Before any peer can finish this call and leave.
  std::vector<Transfer> transfers = std::exchange(listening_, listen(next_));

  if (mates.size() > 1) {
    const Span own{card(table, layout_.rank()), card_bytes_};
    const auto cards =
        back_to_back(std::vector(mates.size(), own), ANYNPU_UINT8, card(table, mates[0]));
    voyage.run_locally(
        {.kind = ANYNPU_ALL_GATHER, .dtype = ANYNPU_UINT8, .send = &own, .recv = cards.data()});
  }
  const size_t bytes = mates.size() > 1 ? mates.size() * card_bytes_ : kDataOffset + data_bytes;
  for (const auto& members : layout_.islands()) {
    if (!is_speaker() || layout_.is_mate(members[0])) continue;
    transfers.push_back(link_.send(members[0], kMeetingChannel, {card(table, mates[0]), bytes}));
  }
  for (Transfer& transfer : transfers) link_.wait(transfer, voyage.context);
  if (mates.size() > 1) {
    const Span all{tables_[table].data(), tables_[table].size()};
    voyage.run_locally({.kind = ANYNPU_BROADCAST, .dtype = ANYNPU_UINT8, .recv = &all});
  }

  std::vector<Signature> signatures(layout_.size());
  for (int rank = 0; rank < layout_.size(); ++rank) {
    std::memcpy(&signatures[rank], card(table, rank), sizeof(Signature));
  }
  return signatures;
}

}  // namespace anynpu::group
