#include "sim_engine/mesh.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <thread>

#include "sim_engine/control.h"

namespace sim {
namespace {

using std::chrono::milliseconds;

struct Header {
  Clock::time_point sent;
  size_t label_size;
  size_t payload_size;
  size_t channel;
};

struct Greeting {
  int rank;
  int size;
};

Clock::time_point new_deadline() {
  return Clock::now() + milliseconds(int64_t(number_setting("comm_timeout_ms", 300'000)));
}

int milliseconds_until(Clock::time_point deadline) {
  return int(
      std::max<int64_t>(0, std::chrono::ceil<milliseconds>(deadline - Clock::now()).count()));
}

Descriptor checked(int descriptor) {
  if (descriptor < 0) refuse(Fault::kExecution, "no file descriptor: {}", std::strerror(errno));
  return Descriptor(descriptor);
}

Descriptor new_socket() { return checked(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)); }

// `action` is bind or connect.
bool attach(int (*action)(int, const sockaddr*, socklen_t), const Descriptor& socket,
            const std::string& id, int rank) {
  sockaddr_un address{.sun_family = AF_UNIX};
  std::format("anynpu-sim/{}/{}", id, rank).copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return action(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
}

void await_input(const Descriptor& socket, Clock::time_point deadline) {
  pollfd request{.fd = socket.get(), .events = POLLIN};
  while (poll(&request, 1, milliseconds_until(deadline)) <= 0) {
    require(Clock::now() < deadline, "not all ranks joined in time", Fault::kTimeout);
  }
}

// Returns the peer's rank.
int greet(const Descriptor& socket, Greeting mine, Clock::time_point deadline) {
  send(socket.get(), &mine, sizeof mine, MSG_NOSIGNAL);
  await_input(socket, deadline);
  Greeting theirs{};
  require(recv(socket.get(), &theirs, sizeof theirs, MSG_WAITALL) == sizeof theirs,
          "a rank left while joining", Fault::kPeerLost);
  require(theirs.size == mine.size, "ranks disagree on their number", Fault::kMismatch);
  return theirs.rank;
}

}  // namespace

Descriptor::~Descriptor() {
  if (value_ >= 0) ::close(value_);
}

Mesh::Mesh(const std::string& id, int rank, int size)
    : rank_(rank), peers_(size), wake_(checked(eventfd(0, EFD_CLOEXEC))) {
  const auto deadline = new_deadline();
  const Descriptor listener = new_socket();
  require(attach(bind, listener, id, rank), "two ranks have the same number");
  listen(listener.get(), size);
  for (int peer = 0; peer < rank; ++peer) {
    Descriptor socket = new_socket();
    for (milliseconds pause(1); !attach(connect, socket, id, peer);) {
      require(Clock::now() < deadline, "not all ranks joined in time", Fault::kTimeout);
      std::this_thread::sleep_for(pause);
      pause = std::min(pause * 2, milliseconds(32));
    }
    greet(socket, {.rank = rank, .size = size}, deadline);
    peers_[peer].socket = std::move(socket);
  }
  for (int higher = rank + 1; higher < size; ++higher) {
    await_input(listener, deadline);
    Descriptor socket = checked(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
    Peer& peer = peers_[greet(socket, {.rank = rank, .size = size}, deadline)];
    require(peer.socket.get() < 0, "two ranks have the same number");
    peer.socket = std::move(socket);
  }
}

void Mesh::post(int peer, Channel channel, const std::string& label, const Buffer& payload) {
  const Header header{.sent = Clock::now(),
                      .label_size = label.size(),
                      .payload_size = payload.size,
                      .channel = static_cast<size_t>(channel)};
  std::string& bytes = peer == rank_ ? peers_[peer].incoming : peers_[peer].outgoing;
  bytes.append(reinterpret_cast<const char*>(&header), sizeof header).append(label);
  bytes.append(reinterpret_cast<const char*>(payload.data), payload.size);
  if (peer == rank_) unpack(peers_[peer]);
}

bool Mesh::has(int peer, Channel channel) const {
  return !peers_[peer].frames[static_cast<size_t>(channel)].empty();
}

Frame Mesh::take(int peer, Channel channel) {
  auto& frames = peers_[peer].frames[static_cast<size_t>(channel)];
  Frame frame = std::move(frames.front());
  frames.pop_front();
  return frame;
}

void Mesh::wait(const std::function<std::vector<int>()>& missing) {
  const auto deadline = new_deadline();
  while (true) {
    require(!closed_, "the communicator was aborted", Fault::kAborted);
    std::vector<int> awaited = missing();
    for (const int peer : awaited) {
      require(peer != rank_, "a message to the rank itself has no partner in its group");
      if (peers_[peer].lost && number_setting("silent_peer_loss", 0) == 0) {
        refuse(Fault::kPeerLost, "rank {} is gone", peer);
      }
    }
    for (int peer = 0; peer < std::ssize(peers_); ++peer) {
      write_to(peers_[peer]);
      if (!peers_[peer].outgoing.empty()) awaited.push_back(peer);
    }
    if (awaited.empty()) return;
    poll_once(deadline, awaited.front());
  }
}

void Mesh::poll_once(Clock::time_point deadline, int awaited) {
  std::vector<pollfd> requests;
  requests.reserve(peers_.size() + 1);
  for (const Peer& peer : peers_) {
    requests.push_back({.fd = peer.lost ? -1 : peer.socket.get(),
                        .events = short(peer.outgoing.empty() ? POLLIN : POLLIN | POLLOUT)});
  }
  requests.push_back({.fd = wake_.get(), .events = POLLIN});
  if (poll(requests.data(), requests.size(), milliseconds_until(deadline)) == 0) {
    refuse(Fault::kTimeout, "timed out waiting for rank {}", awaited);
  }
  for (size_t peer = 0; peer < peers_.size(); ++peer) {
    if ((requests[peer].revents & ~POLLOUT) != 0) read_from(peers_[peer]);
  }
}

void Mesh::write_to(Peer& peer) {
  if (peer.outgoing.empty()) return;
  const ssize_t sent = send(peer.socket.get(), peer.outgoing.data() + peer.written,
                            peer.outgoing.size() - peer.written, MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent < 0 && (errno == EAGAIN || errno == EINTR)) return;
  // Nothing more can be sent to a lost peer; reading finds out that it is lost.
  peer.written = sent < 0 ? peer.outgoing.size() : peer.written + sent;
  if (peer.written < peer.outgoing.size()) return;
  peer.outgoing.clear();
  peer.written = 0;
}

void Mesh::read_from(Peer& peer) {
  std::array<char, 1U << 16U> chunk;
  ssize_t received = 0;
  while ((received = recv(peer.socket.get(), chunk.data(), chunk.size(), MSG_DONTWAIT)) > 0) {
    peer.incoming.append(chunk.data(), received);
  }
  peer.lost = received == 0 || (errno != EAGAIN && errno != EINTR);
  unpack(peer);
}

void Mesh::unpack(Peer& peer) {
  std::string_view rest = peer.incoming;
  for (Header header{}; rest.size() >= sizeof header;) {
    std::memcpy(static_cast<void*>(&header), rest.data(), sizeof header);
    const size_t start = sizeof header + header.label_size;
    if (rest.size() < start + header.payload_size) break;
    Frame frame{.sent = header.sent,
                .label = std::string(rest.substr(sizeof header, header.label_size)),
                .payload = scratch_buffer(header.payload_size)};
    rest.copy(reinterpret_cast<char*>(frame.payload.data), header.payload_size, start);
    peer.frames.at(header.channel).push_back(std::move(frame));
    rest.remove_prefix(start + header.payload_size);
  }
  peer.incoming.erase(0, peer.incoming.size() - rest.size());
}

void Mesh::close() {
  closed_ = true;
  eventfd_write(wake_.get(), 1);
  for (const Peer& peer : peers_) shutdown(peer.socket.get(), SHUT_RDWR);
}

}  // namespace sim
