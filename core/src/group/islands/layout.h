// Which ranks share an island.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

namespace anynpu::group {

// Islands and their members are in rank order.
class Layout {
 public:
  // `lowest` gives, for each rank, the lowest rank of its island.
  Layout(int rank, std::span<const int> lowest)
      : rank_(rank), island_(lowest.size()), seat_(lowest.size()) {
    for (int r = 0; r < std::ssize(lowest); ++r) {
      island_[r] = lowest[r] == r ? static_cast<int>(members_.size()) : island_[lowest[r]];
      if (lowest[r] == r) members_.emplace_back();
      seat_[r] = static_cast<int>(members_[island_[r]].size());
      members_[island_[r]].push_back(r);
    }
    for (const auto& members : members_) {
      for (size_t i = 0; i < members.size() && &members != &mates(); ++i)
        abroad_.push_back(members[i]);
    }
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(island_.size()); }
  [[nodiscard]] const std::vector<std::vector<int>>& islands() const { return members_; }
  [[nodiscard]] int island_of(int rank) const { return island_[rank]; }
  // A rank's number within its island.
  [[nodiscard]] int seat_of(int rank) const { return seat_[rank]; }
  [[nodiscard]] const std::vector<int>& mates() const { return members_[island_[rank_]]; }
  [[nodiscard]] bool is_mate(int rank) const { return island_[rank] == island_[rank_]; }

  // An island's members take turns to deal with the ranks abroad, island by island. This is the
  // member of `island` that deals with `rank`.
  [[nodiscard]] int agent_for(int rank, int island) const {
    size_t turn = seat_[rank];
    for (int i = 0; i < island_[rank]; ++i) turn += i != island ? members_[i].size() : 0;
    return members_[island][turn % members_[island].size()];
  }

  // In each round every mate stands for one rank, or for none (-1). In round 0 that is itself.
  [[nodiscard]] int rounds() const {
    return 1 + static_cast<int>((abroad_.size() + mates().size() - 1) / mates().size());
  }
  [[nodiscard]] int client(int round, int seat) const {
    if (round == 0) return mates()[seat];
    const size_t turn = ((round - 1) * mates().size()) + seat;
    return turn < abroad_.size() ? abroad_[turn] : -1;
  }
  [[nodiscard]] int own_client(int round) const { return client(round, seat_[rank_]); }

 private:
  int rank_;
  std::vector<int> island_;
  std::vector<int> seat_;
  std::vector<std::vector<int>> members_;
  std::vector<int> abroad_;
};

}  // namespace anynpu::group
