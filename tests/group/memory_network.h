// A store and a transport for ranks that are threads.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <list>
#include <map>
#include <mutex>

#include "anynpu/group.h"
#include "anynpu/transport.h"

namespace anynpu::test {

class MemoryStore final : public Store {
 public:
  void set(const std::string& key, std::string_view value) override {
    const std::lock_guard lock(mutex_);
    values_[key] = value;
    changed_.notify_all();
  }
  std::string get(const std::string& key, Milliseconds timeout) override {
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, timeout, [&] { return values_.contains(key); })) {
      fail(ANYNPU_TIMEOUT, "no rank set '{}'", key);
    }
    return values_[key];
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::string, std::string> values_;
};

// As strict as the interface allows: a lost connection never ends a wait, and a message that is too
// long ends the process.
class MemoryNetwork {
 public:
  explicit MemoryNetwork(int size) : ranks_(size) {}

  std::shared_ptr<Transport> connect(int rank) { return std::make_shared<End>(*this, rank); }

  // As if the rank's host had lost power.
  void cut_off(int rank) {
    const std::lock_guard lock(mutex_);
    ranks_[rank].is_closed = true;
  }

  size_t bytes_between(const std::function<bool(int from, int to)>& counts) {
    const std::lock_guard lock(mutex_);
    size_t total = 0;
    for (const auto& [pair, bytes] : traffic_) total += counts(pair.first, pair.second) ? bytes : 0;
    return total;
  }

 private:
  struct Rank {
    uint64_t mark = 0;
    std::optional<Transport::Notice> notice;
    bool is_closed = false;
  };

  struct Pending final : Transport::Operation {
    Pending(MemoryNetwork& owner, bool sends, std::array<int, 3> route, std::span<std::byte> buffer)
        : network(owner), is_send(sends), path(route), data(buffer) {}
    ~Pending() override {
      const std::lock_guard lock(network.mutex_);
      network.unmatched_.remove(this);
    }
    bool wait() override {
      std::unique_lock lock(network.mutex_);
      changed.wait(lock, [&] { return is_done || is_woken; });
      return !std::exchange(is_woken, false);
    }
    void wake() override {
      const std::lock_guard lock(network.mutex_);
      is_woken = true;
      changed.notify_one();
    }

    MemoryNetwork& network;
    bool is_send;
    std::array<int, 3> path;  // from, to, channel
    std::span<std::byte> data;
    std::condition_variable changed;
    bool is_done = false;
    bool is_woken = false;
  };

  std::unique_ptr<Pending> start(bool is_send, std::array<int, 3> path, std::span<std::byte> data) {
    auto mine = std::make_unique<Pending>(*this, is_send, path, data);
    const std::lock_guard lock(mutex_);
    if (ranks_[path[0]].is_closed || ranks_[path[1]].is_closed) throw std::runtime_error("closed");
    const auto found = std::ranges::find_if(unmatched_, [&](const Pending* other) {
      return other->is_send != is_send && other->path == path;
    });
    if (found == unmatched_.end()) {
      unmatched_.push_back(mine.get());
      return mine;
    }
    Pending& theirs = **found;
    unmatched_.erase(found);
    const auto [from, to] = is_send ? std::pair(data, theirs.data) : std::pair(theirs.data, data);
    if (from.empty() || from.size() > to.size()) std::abort();
    std::ranges::copy(from, to.begin());
    traffic_[{path[0], path[1]}] += from.size();
    mine->is_done = theirs.is_done = true;
    theirs.changed.notify_one();
    return mine;
  }

  class End final : public Transport {
   public:
    End(MemoryNetwork& network, int rank) : network_(network), rank_(rank) {}

    std::unique_ptr<Operation> send(int peer, int channel,
                                    std::span<const std::byte> data) override {
      return network_.start(true, {rank_, peer, channel},
                            {const_cast<std::byte*>(data.data()), data.size()});
    }
    std::unique_ptr<Operation> receive(int peer, int channel, std::span<std::byte> data) override {
      return network_.start(false, {peer, rank_, channel}, data);
    }
    void set_mark(uint64_t mark) override {
      const std::lock_guard lock(network_.mutex_);
      network_.ranks_[rank_].mark = mark;
    }
    std::vector<std::optional<uint64_t>> read_marks(Milliseconds /*limit*/) override {
      const std::lock_guard lock(network_.mutex_);
      std::vector<std::optional<uint64_t>> marks;
      marks.reserve(network_.ranks_.size());
      for (const Rank& rank : network_.ranks_) {
        marks.push_back(rank.is_closed ? std::nullopt : std::optional(rank.mark));
      }
      return marks;
    }
    void send_notice(std::string_view text) override {
      const std::lock_guard lock(network_.mutex_);
      Rank& own = network_.ranks_[rank_];
      if (!own.is_closed) own.notice = {std::string(text), own.mark};
    }
    std::optional<Notice> notice_of(int peer) override {
      const std::lock_guard lock(network_.mutex_);
      const Rank& theirs = network_.ranks_[peer];
      return theirs.is_closed && peer != rank_ ? theirs.notice.value_or(Notice()) : theirs.notice;
    }
    void close(Milliseconds /*linger*/) override { network_.cut_off(rank_); }

   private:
    MemoryNetwork& network_;
    int rank_;
  };

  std::mutex mutex_;
  std::vector<Rank> ranks_;
  std::list<Pending*> unmatched_;
  std::map<std::pair<int, int>, size_t> traffic_;
};

}  // namespace anynpu::test
