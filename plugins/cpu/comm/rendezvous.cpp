#include "plugins/cpu/comm/rendezvous.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "anynpu/plugin_support.h"

namespace anynpu::cpu {
namespace {

constexpr const char* kSegmentKey = "cpu/segment";

std::string random_name() {
  std::random_device random;
  return std::format("anynpu-{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random());
}

FileDescriptor open_socket() {
  return FileDescriptor(
      checked(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "open a socket"));
}

// Calls bind or connect.
int call_with_name(decltype(&connect) call, const FileDescriptor& socket, const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t length = name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address),
              offsetof(sockaddr_un, sun_path) + 1 + length);
}

FileDescriptor listen_on(const std::string& name) {
  FileDescriptor listener = open_socket();
  checked(call_with_name(bind, listener, name), "bind a socket");
  checked(listen(listener.get(), SharedSegment::kMaxRanks), "listen on a socket");
  return listener;
}

bool is_same_user(const FileDescriptor& connection) {
  ucred peer{};
  socklen_t length = sizeof(peer);
  return getsockopt(connection.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
         peer.uid == geteuid();
}

// Only a listener on this host can have a full queue.
bool can_reach(const std::string& name) {
  const FileDescriptor probe = open_socket();
  return call_with_name(connect, probe, name) == 0 ? is_same_user(probe) : errno == EAGAIN;
}

bool wait_readable(const FileDescriptor& socket, Clock::time_point deadline) {
  pollfd entry{.fd = socket.get(), .events = POLLIN};
  while (poll(&entry, 1, kPollInterval.count()) <= 0) {
    if (Clock::now() >= deadline) return false;
  }
  return true;
}

// One byte, and room for one descriptor beside it.
struct DescriptorMessage {
  char byte = 0;
  iovec part{.iov_base = &byte, .iov_len = 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{.msg_iov = &part,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = control.size()};
};

void send_file(const FileDescriptor& connection, int file) {
  DescriptorMessage wrapper;
  cmsghdr* header = CMSG_FIRSTHDR(&wrapper.message);
  header->cmsg_len = CMSG_LEN(sizeof(int));
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(header), &file, sizeof(int));
  checked(sendmsg(connection.get(), &wrapper.message, MSG_NOSIGNAL),
          "send shared memory to a rank");
}

FileDescriptor receive_file(const FileDescriptor& connection) {
  DescriptorMessage wrapper;
  int file = -1;
  if (recvmsg(connection.get(), &wrapper.message, MSG_CMSG_CLOEXEC) == 1) {
    const cmsghdr* header = CMSG_FIRSTHDR(&wrapper.message);
    if (header != nullptr) std::memcpy(&file, CMSG_DATA(header), sizeof(int));
  }
  return FileDescriptor(file);
}

// Ranks that are threads of one process must share one SharedSegment.
std::shared_ptr<SharedSegment> open_once(
    const std::string& name, const std::function<std::shared_ptr<SharedSegment>()>& open) {
  static auto& mutex = *new std::mutex;
  static auto& segments = *new std::map<std::string, std::weak_ptr<SharedSegment>>;
  const std::lock_guard lock(mutex);
  std::erase_if(segments, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<SharedSegment> segment = segments[name].lock();
  if (!segment) segments[name] = segment = open();
  return segment;
}

Place place_of(const anynpu_comm_config& config) {
  if (config.labels != nullptr) return {config.rank, {config.labels, config.labels + config.size}};
  Place place{config.rank, std::vector<int>(config.size)};
  std::iota(place.labels.begin(), place.labels.end(), 0);
  return place;
}

void admit_ranks(const Peers& peers, const FileDescriptor& listener, int64_t timeout_ms) {
  const auto deadline = deadline_after(timeout_ms);
  const auto missing = [&] {
    std::vector<int> ranks;
    for (int rank = 0; rank < peers.size(); ++rank) {
      if (peers.member(rank).presence.load() == Presence::kJoining) ranks.push_back(rank);
    }
    return name_ranks(ranks, peers.place());
  };
  const auto await = [&](const FileDescriptor& socket) {
    if (wait_readable(socket, deadline)) return;
    throw timeout_error(timeout_ms, missing() + " to join", peers.place());
  };
  std::vector<FileDescriptor> connections;
  while (std::ssize(connections) < peers.size() - 1) {
    await(listener);
    FileDescriptor connection(
        checked(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC), "accept a rank"));
    if (!is_same_user(connection)) continue;
    send_file(connection, peers.segment().file());
    connections.push_back(std::move(connection));
  }
  // Until a rank holds its lock, only its socket can show that it has died.
  for (const FileDescriptor& connection : connections) {
    await(connection);
    char attached = 0;
    if (recv(connection.get(), &attached, 1, 0) != 1) {
      fail(ANYNPU_PEER_FAILED, "{} failed to join the group", missing());
    }
  }
}

std::shared_ptr<Peers> share_segment(const anynpu_comm_config& config) {
  const std::string name = random_name();
  auto peers = std::make_shared<Peers>(
      open_once(name, [&] { return std::make_shared<SharedSegment>(config.size); }),
      place_of(config));
  if (config.size == 1) return peers;
  try {
    const FileDescriptor listener = listen_on(name);
    support::publish(config.rendezvous, kSegmentKey, name);
    admit_ranks(*peers, listener, config.timeout_ms);
  } catch (const Error& error) {
    throw peers->break_with(error);
  }
  return peers;
}

std::shared_ptr<Peers> receive_segment(const anynpu_comm_config& config) {
  const auto deadline = deadline_after(config.timeout_ms);
  const Place place = place_of(config);
  const std::string name = support::look_up(config.rendezvous, kSegmentKey);
  const auto refused = [&] {
    return Error(ANYNPU_PEER_FAILED,
                 std::format("rank {} did not share its memory: it has failed or timed out, or it "
                             "runs on another host or as another user",
                             place.labels[0]));
  };
  const FileDescriptor connection = open_socket();
  while (call_with_name(connect, connection, name) != 0) {
    if (errno != EAGAIN || Clock::now() >= deadline) throw refused();
    poll(nullptr, 0, 1);
  }
  if (!is_same_user(connection) || !wait_readable(connection, deadline)) throw refused();
  const auto segment = open_once(name, [&] {
    FileDescriptor file = receive_file(connection);
    if (!file) throw refused();
    return std::make_shared<SharedSegment>(config.size, std::move(file));
  });
  auto peers = std::make_shared<Peers>(segment, place);
  // If the first rank has failed meanwhile, the segment says why.
  send(connection.get(), "", 1, MSG_NOSIGNAL);
  return peers;
}

}  // namespace

void find_islands(const anynpu_comm_config& config, std::span<int32_t> island) {
  island[0] = 0;
  if (config.size == 1) return;
  const auto key = [](std::string_view what, int rank) {
    return std::format("cpu/{}/{}", what, rank);
  };
  const std::string name = random_name();
  const std::string host =
      std::format(" {} {}", geteuid(), support::text_option("host_id").value_or(""));
  const FileDescriptor listener = listen_on(name);
  support::publish(config.rendezvous, key("address", config.rank), name + host);

  int lowest = 0;
  for (; lowest < config.rank; ++lowest) {
    const std::string address = support::look_up(config.rendezvous, key("address", lowest));
    if (address.substr(name.size()) == host && can_reach(address.substr(0, name.size()))) break;
  }
  support::publish(config.rendezvous, key("island", config.rank), std::to_string(lowest));
  // This also keeps the listener open until every rank has tried it.
  for (int rank = 1; rank < config.size; ++rank) {
    island[rank] = rank == config.rank
                       ? lowest
                       : std::stoi(support::look_up(config.rendezvous, key("island", rank)));
  }
}

std::shared_ptr<Peers> attach(const anynpu_comm_config& config) {
  return config.rank == 0 ? share_segment(config) : receive_segment(config);
}

}  // namespace anynpu::cpu
