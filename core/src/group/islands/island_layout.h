// Which ranks share an island.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

namespace anynpu::group {

// Islands and their members are in rank order.
class IslandLayout {
 public:
  // `lowest` gives, for each rank, the lowest rank of its island.
  IslandLayout(int rank, std::span<const int> lowest)
      : rank_(rank), island_(lowest.size()), local_rank_(lowest.size()) {
    for (int r = 0; r < std::ssize(lowest); ++r) {
      island_[r] = lowest[r] == r ? static_cast<int>(members_.size()) : island_[lowest[r]];
      if (lowest[r] == r) members_.emplace_back();
      local_rank_[r] = static_cast<int>(members_[island_[r]].size());
      members_[island_[r]].push_back(r);
    }
    for (const auto& members : members_) {
      for (size_t i = 0; i < members.size() && &members != &local_members(); ++i)
        remote_ranks_.push_back(members[i]);
    }
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(island_.size()); }
  [[nodiscard]] const std::vector<std::vector<int>>& islands() const { return members_; }
  [[nodiscard]] int island_of(int rank) const { return island_[rank]; }
  // A rank's number within its island.
  [[nodiscard]] int local_rank_of(int rank) const { return local_rank_[rank]; }
  // The ranks of this rank's island, itself included.
  [[nodiscard]] const std::vector<int>& local_members() const { return members_[island_[rank_]]; }
  [[nodiscard]] bool is_local(int rank) const { return island_[rank] == island_[rank_]; }

  // The ranks outside an island are dealt out to its members in turn, and each member does the
  // island's sending and receiving for those that it gets. This is the member that gets `rank`.
  [[nodiscard]] int proxy_for(int rank, int island) const {
    size_t turn = local_rank_[rank];
    for (int i = 0; i < island_[rank]; ++i) turn += i != island ? members_[i].size() : 0;
    return members_[island][turn % members_[island].size()];
  }

  // Collectives inside the island go in rounds. In each, every member represents one rank, or none
  // (-1): itself in round 0, and then one by one the ranks whose proxy it is.
  [[nodiscard]] int rounds() const {
    return 1 + static_cast<int>((remote_ranks_.size() + local_members().size() - 1) /
                                local_members().size());
  }
  [[nodiscard]] int represented_rank(int round, int local_rank) const {
    if (round == 0) return local_members()[local_rank];
    const size_t turn = ((round - 1) * local_members().size()) + local_rank;
    return turn < remote_ranks_.size() ? remote_ranks_[turn] : -1;
  }
  [[nodiscard]] int own_represented_rank(int round) const {
    return represented_rank(round, local_rank_[rank_]);
  }

 private:
  int rank_;
  std::vector<int> island_;
  std::vector<int> local_rank_;
  std::vector<std::vector<int>> members_;
  std::vector<int> remote_ranks_;
};

}  // namespace anynpu::group
