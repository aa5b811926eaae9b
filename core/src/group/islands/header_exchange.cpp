#include "group/islands/header_exchange.h"

#include <cstring>
#include <utility>

#include "group/islands/channels.h"

namespace anynpu::group {
namespace {

// Inside an island every exchange moves the whole table; a lone rank sends only what it has filled.
constexpr size_t kTableBytes = 20 << 10;
constexpr size_t kTableBytesOfLoneRanks = 132 << 10;

bool is_offer(const Signature& signature) {
  return signature.common.family == Signature::Family::kOffer;
}

}  // namespace

HeaderExchange::HeaderExchange(const IslandLayout& layout, PeerMonitor& monitor)
    : layout_(layout), monitor_(monitor), position_(layout.size()) {
  const size_t ranks = layout.size();
  const size_t budget = layout.islands().size() == ranks ? kTableBytesOfLoneRanks : kTableBytes;
  header_bytes_ = std::max(budget / ranks / 16 * 16, kDataOffset + 16);
  for (auto& table : tables_) table.resize(ranks * header_bytes_);
  for (size_t next = 0; const auto& members : layout.islands()) {
    for (const int rank : members) position_[rank] = next++;
  }
  listening_ = listen(next_);
}

std::vector<Transfer> HeaderExchange::listen(int table) {
  std::vector<Transfer> transfers;
  for (const auto& members : layout_.islands()) {
    if (!is_leader() || layout_.is_local(members[0])) continue;
    transfers.push_back(monitor_.receive(
        members[0], kHeaderChannel, {header(table, members[0]), members.size() * header_bytes_}));
  }
  return transfers;
}

std::vector<Signature> HeaderExchange::exchange(const Signature& mine, size_t data_bytes,
                                                const IslandCall& island_call) {
  std::vector<Signature> all = exchange_once(mine, data_bytes, island_call);
  while (!is_offer(mine) && std::ranges::any_of(all, is_offer)) {
    std::memcpy(own_data(), data_of(layout_.rank()), data_bytes);
    all = exchange_once(mine, data_bytes, island_call);
  }
  monitor_.note_all_arrived();
  return all;
}

std::vector<Signature> HeaderExchange::exchange_once(const Signature& mine, size_t data_bytes,
                                                     const IslandCall& island_call) {
  const int table = std::exchange(next_, 1 - next_);
  const std::vector<int>& local_members = layout_.local_members();
  std::memcpy(header(table, layout_.rank()), &mine, sizeof(mine));
  // The next receives start now, before any peer can finish this call and leave.
  std::vector<Transfer> transfers = std::exchange(listening_, listen(next_));

  if (local_members.size() > 1) {
    const Span own{header(table, layout_.rank()), header_bytes_};
    const auto headers = back_to_back(std::vector(local_members.size(), own), ANYNPU_UINT8,
                                      header(table, local_members[0]));
    island_call.run_locally(
        {.kind = ANYNPU_ALL_GATHER, .dtype = ANYNPU_UINT8, .send = &own, .recv = headers.data()});
  }
  const size_t bytes =
      local_members.size() > 1 ? local_members.size() * header_bytes_ : kDataOffset + data_bytes;
  for (const auto& members : layout_.islands()) {
    if (!is_leader() || layout_.is_local(members[0])) continue;
    transfers.push_back(
        monitor_.send(members[0], kHeaderChannel, {header(table, local_members[0]), bytes}));
  }
  for (Transfer& transfer : transfers) monitor_.wait(transfer, island_call.context);
  if (local_members.size() > 1) {
    const Span all{tables_[table].data(), tables_[table].size()};
    island_call.run_locally({.kind = ANYNPU_BROADCAST, .dtype = ANYNPU_UINT8, .recv = &all});
  }

  std::vector<Signature> signatures(layout_.size());
  for (int rank = 0; rank < layout_.size(); ++rank) {
    std::memcpy(&signatures[rank], header(table, rank), sizeof(Signature));
  }
  return signatures;
}

}  // namespace anynpu::group
