// Carries bytes of host memory between the ranks of one group. Islands are joined by one.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

namespace anynpu {

// Thread-safe. Messages between two ranks on one channel match in order, and advance by themselves
// once both ends have started them. There are no deadlines: the group keeps those. Destroying the
// transport, after all its requests, ends its connections.
class Transport {
 public:
  // Destroying an unfinished request releases its buffer and spoils the connection.
  class Request {
   public:
    virtual ~Request() = default;
    // Blocks until the buffer is free (true) or wake() is called (false, and it may be called
    // again). May throw once the connection has ended, but need not notice that.
    virtual bool wait() = 0;
    // Ends the wait() that another thread is in, or else the next one.
    virtual void wake() = 0;
  };

  static constexpr int kAnyPeer = -1;

  virtual ~Transport() = default;

  // Neither waits for the peer; both throw if the connection has ended. Buffers are not empty, and
  // channels not negative. A message may be shorter than the buffer that takes it, never longer.
  virtual std::unique_ptr<Request> send(int peer, int channel, std::span<const std::byte> data) = 0;
  virtual std::unique_ptr<Request> receive(int peer, int channel, std::span<std::byte> data) = 0;

  // False once the peer has destroyed its transport or died. Does not block.
  virtual bool is_connected(int peer) = 0;
};

}  // namespace anynpu
