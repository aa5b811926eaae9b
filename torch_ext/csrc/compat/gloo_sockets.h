// Keeps Gloo's sockets from forked children. A child that held them would keep the connections of
// a dead rank open, and its peers waiting.
#pragma once

#include <sys/types.h>

#include <map>

namespace anynpu::torch_ext {

// Gloo does not show its descriptors, so they are taken to be the connections that appear while it
// starts. One that another thread opens meanwhile is also closed, in forked children only.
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
  std::map<int, ino_t> earlier_;
  std::map<int, ino_t> sockets_;  // Gloo may close one, and its number then be reused
};

}  // namespace anynpu::torch_ext
