// The frames that carry users' messages between two ranks of different islands.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <span>

#include "anynpu/message_matcher.h"
#include "group/islands/peer_monitor.h"

namespace anynpu::group {

// A whole message's data follows its frame; an offer's goes on the payload channel of its id.
struct Frame {
  MessageHeader header;  // left at its default in a frame that only tells the window
  uint64_t window = 0;   // how many receives for frames the sender has started so far
};

// A few receives are always waiting, so a frame within the peer's window arrives whatever the peer
// does next. Not thread-safe.
class FrameChannel {
 public:
  static constexpr size_t kMaxDataBytes = 128 << 10;

  FrameChannel(PeerMonitor& monitor, int peer);

  // Copies the data. Frames are numbered from 0.
  void send(const MessageHeader& header, std::span<const std::byte> data = {});
  [[nodiscard]] uint64_t next_number() const { return sent_; }
  [[nodiscard]] bool will_arrive(uint64_t number) const { return number < peer_window_; }

  // The receive of the next frame; null once the peer has gone and all its frames are taken.
  [[nodiscard]] Transfer* incoming() {
    return incoming_.empty() ? nullptr : &incoming_.front().transfer;
  }
  // Once incoming() has finished, read() shows its frame, until pop() reuses the buffer.
  std::pair<MessageHeader, std::span<const std::byte>> read();
  void pop();

 private:
  struct FrameBuffer {
    std::unique_ptr<std::byte[]> memory;
    Transfer transfer;
  };

  void listen(std::unique_ptr<std::byte[]> memory);
  void announce_window();

  PeerMonitor& monitor_;
  int peer_;
  std::deque<FrameBuffer> incoming_;
  std::deque<FrameBuffer> outgoing_;  // until the peer has read them
  uint64_t sent_ = 0;
  uint64_t window_ = 0;
  uint64_t announced_window_ = 0;
  uint64_t peer_window_ = 0;
};

}  // namespace anynpu::group
