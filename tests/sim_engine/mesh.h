// A socket between each pair of ranks. Their names are abstract, so nothing is left behind, and a
// peer that dies closes its end.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <deque>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "sim_engine/memory.h"
#include "sim_engine/stream.h"

namespace sim {

enum class Channel : uint8_t { kCollective, kMessage, kReceipt };

struct Frame {
  Clock::time_point sent;
  std::string label;  // what the sender is doing, for the receiver to compare
  Buffer payload;
};

class Descriptor {
 public:
  explicit Descriptor(int value = -1) : value_(value) {}
  Descriptor(Descriptor&& other) noexcept : value_(std::exchange(other.value_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(value_, other.value_);
    return *this;
  }
  ~Descriptor();

  [[nodiscard]] int get() const { return value_; }

 private:
  int value_;
};

// For one thread at a time, except for close().
class Mesh {
 public:
  Mesh(const std::string& id, int rank, int size);

  // Copies the payload; the frame leaves during wait(). A rank may post to itself.
  void post(int peer, Channel channel, const std::string& label, const Buffer& payload = {});
  [[nodiscard]] bool has(int peer, Channel channel) const;
  Frame take(int peer, Channel channel);

  // Moves frames until all posted ones have left and `missing` names no more peers.
  void wait(const std::function<std::vector<int>()>& missing);

  // Ends a wait(), now or later, with kAborted. Peers see this rank as lost.
  void close();

 private:
  struct Peer {
    Descriptor socket;
    bool lost = false;
    std::string outgoing;
    size_t written = 0;
    std::string incoming;
    std::array<std::deque<Frame>, 3> frames;
  };

  void poll_once(Clock::time_point deadline, int awaited);
  static void write_to(Peer& peer);
  static void read_from(Peer& peer);
  static void unpack(Peer& peer);

  int rank_;
  std::vector<Peer> peers_;
  Descriptor wake_;
  std::atomic<bool> closed_ = false;
};

}  // namespace sim
