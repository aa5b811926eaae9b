#include "backend/gloo_sockets.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <mutex>
#include <string>

namespace anynpu::torch_ext {
namespace {

ino_t socket_inode(int descriptor) {
  struct stat status{};
  return fstat(descriptor, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

std::set<int> open_epolls() {
  std::set<int> epolls;
  std::error_code gone;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", gone)) {
    if (std::filesystem::read_symlink(entry, gone) == "anon_inode:[eventpoll]") {
      epolls.insert(std::stoi(entry.path().filename()));
    }
  }
  return epolls;
}

struct Registry {
  static Registry& get() {
    static Registry& registry = *[] {
      pthread_atfork([] { get().mutex.lock(); }, [] { get().mutex.unlock(); },
                     [] { get().start_child(); });
      return new Registry;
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

GlooSockets::GlooSockets() : earlier_epolls_(open_epolls()) {}

GlooSockets::~GlooSockets() {
  const std::lock_guard lock(Registry::get().mutex);
  Registry::get().all.erase(&sockets_);
}

void GlooSockets::close_in_children() {
  for (const int epoll : open_epolls()) {
    if (earlier_epolls_.contains(epoll)) continue;
    std::ifstream info("/proc/self/fdinfo/" + std::to_string(epoll));
    int descriptor = 0;
    for (std::string word; info >> word;) {
      if (word != "tfd:" || !(info >> descriptor)) continue;
      if (const ino_t inode = socket_inode(descriptor)) sockets_[descriptor] = inode;
    }
  }
  const std::lock_guard lock(Registry::get().mutex);
  Registry::get().all.insert(&sockets_);
}

}  // namespace anynpu::torch_ext
