// Matches sends with receives and moves their bytes. Never waits, and is not thread-safe.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "anynpu/plugin.h"
#include "plugins/cpu/comm/peers.h"
#include "plugins/cpu/comm/ring.h"

namespace anynpu::cpu {

// Beyond the tags that post() can name. Messages with this tag must match in length exactly.
inline constexpr int64_t kTransferTag = int64_t{1} << 32;

// A completion that is due, to be called once no lock is held.
struct Outcome {
  anynpu_completion completion;
  int peer;
  std::optional<Error> error;
};

// A failure breaks the communicator and ends every message; nothing here throws it.
class Messages {
 public:
  explicit Messages(Peers& peers);

  void add(const anynpu_message& message, int64_t tag, const anynpu_completion& completion,
           int64_t timeout_ms);
  // Does a bounded amount of what can be done now, and returns whether there was any.
  bool advance();
  // Looks for peers that are gone. When `thorough`, also for killed ones and for deadlines.
  void audit(bool thorough);

  [[nodiscard]] size_t pending() const { return pending_.size(); }
  // The peer that news will probably come from, or a negative number.
  [[nodiscard]] int likely_peer() const;
  std::vector<Outcome> take_outcomes() { return std::exchange(outcomes_, {}); }

 private:
  struct Pending {
    bool is_send;
    int peer;  // of an any-source receive: ANYNPU_ANY_SOURCE until it is matched
    int64_t tag;
    anynpu_dtype dtype;
    std::byte* data;
    size_t bytes;
    size_t moved;
    anynpu_completion completion;
    int64_t timeout_ms;
    Clock::time_point deadline;
    uint64_t id;
  };
  using Handle = std::list<Pending>::iterator;
  using Key = std::tuple<int64_t, int, uint64_t>;  // tag, peer, order of arrival

  // A message or offer that came before its receive.
  struct Early {
    Packet packet;
    std::vector<std::byte> payload;
  };

  struct Link {
    Ring out;
    Ring in;
    std::list<Packet> answers;
    std::list<Handle> unsent;
    std::map<uint64_t, Handle> offered;
    std::list<Handle> sending;    // in the order of the peer's answers
    std::list<Handle> receiving;  // in the order of this rank's answers
    size_t awaited = 0;           // pending messages that name this peer
    bool streamed = false;        // since the last thorough audit
  };

  template <typename Body>
  void guard(const Body& body);
  void add_receive(Handle receive);
  bool write_to(int peer);
  bool read_from(int peer);
  void on_arrival(int peer, const Packet& packet);
  void on_data(Link& link, const Packet& packet);
  bool claim(Handle receive);
  void match(Handle receive, int peer, const Packet& packet);
  void finish(Handle message, std::optional<Error> error = std::nullopt);
  void give_up_on(Handle message, const Error& error);
  void check_departures(bool probe);
  void check_deadlines();

  Peers& peers_;
  std::vector<Link> links_;
  std::list<Pending> pending_;
  std::map<Key, Handle> unmatched_;
  std::map<Key, Early> early_;
  std::vector<Outcome> outcomes_;
  size_t any_source_ = 0;
  uint64_t next_id_ = 0;
  int first_peer_ = 0;
};

}  // namespace anynpu::cpu
