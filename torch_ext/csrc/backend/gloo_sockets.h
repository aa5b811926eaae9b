// Keeps Gloo's sockets from forked children. A child that held them would keep the connections of
// a dead rank open, and its peers waiting.
#pragma once

#include <sys/types.h>

#include <map>
#include <set>

namespace anynpu::torch_ext {

// Gloo does not show its descriptors, but each instance watches them with an epoll of its own.
class GlooSockets {
 public:
  // Made before Gloo is.
  GlooSockets();
  GlooSockets(const GlooSockets&) = delete;
  GlooSockets& operator=(const GlooSockets&) = delete;
  ~GlooSockets();

  // Called once Gloo has connected.
  void close_in_children();

 private:
  std::set<int> earlier_epolls_;
  std::map<int, ino_t> sockets_;  // Gloo may close one, and its number then be reused
};

}  // namespace anynpu::torch_ext
