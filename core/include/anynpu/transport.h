// Carries bytes of host memory between the ranks of one group. Islands are joined by one.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace anynpu {

// Thread-safe. Messages between two ranks on one channel match in order. They move only once both
// ends have started them, and then by themselves. There are no deadlines: the group keeps those.
// Transports may share their connections. Then the first notice and the first close() count for
// all.
class Transport {
 public:
  // Destroying an unfinished operation releases its buffer and may spoil the connection.
  class Operation {
   public:
    virtual ~Operation() = default;
    // Blocks until the buffer is free (true) or wake() is called (false, and it may be called
    // again). May throw if the connection ends first, but need not notice that.
    virtual bool wait() = 0;
    // Ends the wait() that another thread is in, or else the next one.
    virtual void wake() = 0;
  };

  // Why a rank has gone.
  struct Notice {
    std::string text;  // empty if its connection has ended without a notice
    uint64_t mark = 0;
  };

  static constexpr int kChannels = 1 << 29;
  static constexpr size_t kMaxNoticeBytes = 2000;

  virtual ~Transport() = default;

  // Neither waits for the peer; both throw if the connection has ended. Buffers are not empty. A
  // message may be shorter than the buffer that takes it, never longer.
  virtual std::unique_ptr<Operation> send(int peer, int channel,
                                          std::span<const std::byte> data) = 0;
  virtual std::unique_ptr<Operation> receive(int peer, int channel, std::span<std::byte> data) = 0;

  // Sets a number that peers can read whatever this rank's threads are doing.
  virtual void set_mark(uint64_t mark) = 0;
  // The marks of the ranks that answer within `limit`. Called at most once.
  virtual std::vector<std::optional<uint64_t>> read_marks(std::chrono::milliseconds limit) = 0;

  // Tells all peers why this rank is going, and its mark, without waiting. Called once.
  virtual void send_notice(std::string_view text) = 0;
  // Null while the rank, which may be this one, has not gone. Does not block.
  virtual std::optional<Notice> notice_of(int rank) = 0;
  // Gives what has been sent at most `linger` to arrive, then ends all connections.
  virtual void close(std::chrono::milliseconds linger) = 0;
};

}  // namespace anynpu
