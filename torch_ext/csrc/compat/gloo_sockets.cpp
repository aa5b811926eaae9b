#include "compat/gloo_sockets.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <mutex>
#include <set>
#include <string>

namespace anynpu::torch_ext {
namespace {

ino_t socket_inode(int descriptor) {
  struct stat status{};
  return fstat(descriptor, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

std::map<int, ino_t> open_network_sockets() {
  std::map<int, ino_t> sockets;
  std::error_code gone;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", gone)) {
    const int descriptor = std::stoi(entry.path().filename());
    sockaddr_storage peer{};
    socklen_t length = sizeof(peer);
    if (getpeername(descriptor, reinterpret_cast<sockaddr*>(&peer), &length) != 0) continue;
    if (peer.ss_family != AF_UNIX) sockets[descriptor] = socket_inode(descriptor);
  }
  return sockets;
}

struct SocketRegistry {
  static SocketRegistry& get() {
    static SocketRegistry& registry = *[] {
      pthread_atfork([] { get().mutex.lock(); }, [] { get().mutex.unlock(); },
                     [] { get().start_child(); });
      return new SocketRegistry;
    }();
    return registry;
  }

  // The numbers stay taken, in case the child's copy of Gloo closes them.
  void start_child() {
    const int null = open("/dev/null", O_RDWR | O_CLOEXEC);
    for (const auto* sockets : all) {
      for (const auto& [descriptor, inode] : *sockets) {
        if (socket_inode(descriptor) == inode) dup3(null, descriptor, O_CLOEXEC);
      }
    }
    close(null);
    mutex.unlock();
  }

  std::mutex mutex;
  std::set<const std::map<int, ino_t>*> all;
};

}  // namespace

GlooSockets::GlooSockets() : earlier_(open_network_sockets()) {}

GlooSockets::~GlooSockets() {
  const std::lock_guard lock(SocketRegistry::get().mutex);
  SocketRegistry::get().all.erase(&sockets_);
}

void GlooSockets::close_in_children() {
  std::ranges::set_difference(open_network_sockets(), earlier_,
                              std::inserter(sockets_, sockets_.end()));
  const std::lock_guard lock(SocketRegistry::get().mutex);
  SocketRegistry::get().all.insert(&sockets_);
}

}  // namespace anynpu::torch_ext
