// The frames that carry users' messages between two ranks of different islands.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <span>

#include "group/islands/link.h"

namespace anynpu::group {

struct Frame {
  enum class Kind : int32_t {
    kMessage,  // with its data
    kOffer,    // of data that waits on the payload channel of this frame's number
    kAccept,   // the receive for offer `number` has started
    kWindow,   // only for the field below
  };

  Kind kind = Kind::kWindow;
  anynpu_dtype dtype = ANYNPU_UINT8;
  int64_t tag = 0;
  uint64_t bytes = 0;
  uint64_t number = 0;
  uint64_t window = 0;  // how many receives for frames the sender has started so far
};

// A few receives are always waiting, so a frame within the peer's window arrives whatever the peer
// does next. Not thread-safe.
class Line {
 public:
  static constexpr size_t kMaxDataBytes = 128 << 10;

  Line(Link& link, int peer);

  // Copies the data. Frames are numbered from 0.
  void send(Frame frame, std::span<const std::byte> data = {});
  [[nodiscard]] uint64_t next_number() const { return sent_; }
  [[nodiscard]] bool will_arrive(uint64_t number) const { return number < peer_window_; }

  // The receive of the next frame; null once the peer has gone and all its frames are taken.
  [[nodiscard]] Transfer* incoming() {
    return incoming_.empty() ? nullptr : &incoming_.front().transfer;
  }
  // After that has finished: reads it, and later makes room for another.
  std::pair<Frame, std::span<const std::byte>> read();
  void pop();

 private:
  struct Slot {
    std::unique_ptr<std::byte[]> memory;
    Transfer transfer;
  };

  void listen(std::unique_ptr<std::byte[]> memory);
  void announce_window();

  Link& link_;
  int peer_;
  std::deque<Slot> incoming_;
  std::deque<Slot> outgoing_;  // until the peer has read them
  uint64_t sent_ = 0;
  uint64_t window_ = 0;
  uint64_t announced_window_ = 0;
  uint64_t peer_window_ = 0;
};

}  // namespace anynpu::group
