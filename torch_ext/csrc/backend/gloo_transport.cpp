// Gloo offers sends, receives and blocking waits. The rest is built on three of its habits: a
// started message moves on Gloo's own thread, a connection that ends fails its pending receives,
// and a wait that times out ends all connections of its tag's network interface.
#include "backend/gloo_transport.h"

#include <ATen/ops/from_blob.h>
#include <c10/util/ScopeExit.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <utility>
#include <vector>

#include "compat/gloo_sockets.h"

namespace anynpu::torch_ext {
namespace {

using std::chrono::milliseconds;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

constexpr milliseconds kForever = std::chrono::years(100);
constexpr milliseconds kRestOfFarewell{1000};
constexpr uint64_t kNoMark = UINT64_MAX;

// Gloo gives a tag the interface `tag % interfaces`, so the last two start runs with one for each.
constexpr int kMostInterfaces = 1024;
enum OwnChannel : int {
  kFarewell = Transport::kChannels,
  kMark,
  kEchoes,
  kSilent = kEchoes + kMostInterfaces,
};

// As ProcessGroupGloo counts them.
int interface_count() {
  const char* names = std::getenv("GLOO_SOCKET_IFNAME");
  return names == nullptr ? 1
                          : 1 + static_cast<int>(std::ranges::count(std::string_view(names), ','));
}

class GlooRequest final : public Transport::Request {
 public:
  explicit GlooRequest(WorkPtr work) : work_(std::move(work)) {}

  bool wait() override { return work_->wait(kForever); }
  void wake() override { work_->abort(); }

 private:
  WorkPtr work_;
};

std::vector<at::Tensor> as_tensors(const void* data, size_t bytes) {
  return {at::from_blob(const_cast<void*>(data), {static_cast<int64_t>(bytes)}, at::kByte)};
}

// For a step that a peer's departure makes pointless.
template <typename Body>
bool unless_gone(const Body& body) {
  try {
    body();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

// Gloo's thread spins while another holds a connection's lock. If it had pushed that one off its
// CPU on waking, it would spin for a whole time slice. Threads inherit a policy that forbids this.
c10::intrusive_ptr<c10d::Backend> with_polite_threads(
    const std::function<c10::intrusive_ptr<c10d::Backend>()>& make_gloo) {
  const sched_param no_priority{};
  const bool changed =
      sched_getscheduler(0) == SCHED_OTHER && sched_setscheduler(0, SCHED_BATCH, &no_priority) == 0;
  const auto restore = c10::make_scope_exit([&] {
    if (changed) sched_setscheduler(0, SCHED_OTHER, &no_priority);
  });
  return make_gloo();
}

class GlooTransport final : public Transport {
 public:
  explicit GlooTransport(const std::function<c10::intrusive_ptr<c10d::Backend>()>& make_gloo)
      : gloo_(with_polite_threads(make_gloo)), peers_(gloo_->getSize()) {
    // These sends stay pending until the peer asks, which then needs no thread of ours.
    for_each_peer([&](int rank, Peer& peer) {
      peer.listening = start_receive(rank, kFarewell, &peer.farewell, sizeof(Farewell));
      peer.pending.push_back(start_send(rank, kMark, &mark_, sizeof(mark_)));
      for (int i = 0; i < interfaces_; ++i) {
        peer.pending.push_back(start_send(rank, kEchoes + i, &mark_, sizeof(mark_)));
      }
    });
    sockets_.close_in_children();
  }

  std::unique_ptr<Request> send(int peer, int channel, std::span<const std::byte> data) override {
    return std::make_unique<GlooRequest>(start_send(peer, channel, data.data(), data.size()));
  }
  std::unique_ptr<Request> receive(int peer, int channel, std::span<std::byte> data) override {
    return std::make_unique<GlooRequest>(start_receive(peer, channel, data.data(), data.size()));
  }

  void set_mark(uint64_t mark) override { mark_.store(mark, std::memory_order_relaxed); }

  std::vector<std::optional<uint64_t>> read_marks(milliseconds limit) override {
    for_each_peer([&](int rank, Peer& peer) {
      peer.pending.push_back(start_receive(rank, kMark, &peer.mark, sizeof(peer.mark)));
    });
    std::this_thread::sleep_for(limit);
    std::vector<std::optional<uint64_t>> marks(peers_.size());
    marks[gloo_->getRank()] = mark_;
    for_each_peer([&](int rank, const Peer& peer) {
      if (peer.mark != kNoMark) marks[rank] = peer.mark;
    });
    return marks;
  }

  void say_farewell(std::string_view words) override {
    farewell_.length = words.copy(farewell_.words.data(), farewell_.words.size());
    for_each_peer([&](int rank, Peer& peer) {
      peer.pending.push_back(start_send(rank, kFarewell, &farewell_, sizeof(farewell_)));
    });
  }

  std::optional<std::string> farewell_of(int rank) override {
    const std::lock_guard lock(mutex_);
    Peer& peer = peers_[rank];
    if (peer.words) return peer.words;
    const bool connected = peer.listening && unless_gone([&] {
                             if (peer.farewell.length == 0) {
                               peer.listening->abort();  // so that the wait only looks for an error
                               peer.listening->wait(kForever);
                             } else {
                               peer.listening->wait(kRestOfFarewell);
                               peer.words.emplace(peer.farewell.words.data(), peer.farewell.length);
                             }
                           });
    if (!connected) peer.words.emplace();
    return peer.words;
  }

  // A peer echoes only after it has read all that we wrote before. Closing a socket earlier could
  // drop data that the kernel has yet to send.
  void close(milliseconds linger) override {
    const auto deadline = std::chrono::steady_clock::now() + linger;
    const auto wait_for = [&](const WorkPtr& work, milliseconds limit) {
      unless_gone([&] { work->wait(std::max(limit, milliseconds(1))); });
    };
    std::vector<WorkPtr> echoes;
    for_each_peer([&](int rank, Peer& peer) {
      peer.echoes.resize(interfaces_);
      for (int i = 0; i < interfaces_; ++i) {
        echoes.push_back(start_receive(rank, kEchoes + i, &peer.echoes[i], sizeof(uint64_t)));
      }
    });
    for (const WorkPtr& echo : echoes) {
      wait_for(echo, std::chrono::ceil<milliseconds>(deadline - std::chrono::steady_clock::now()));
    }
    char nothing = 0;
    auto tensors = as_tensors(&nothing, 1);
    for (int i = 0; i < interfaces_; ++i) {
      unless_gone([&] { wait_for(gloo_->recvAnysource(tensors, kSilent + i), milliseconds(0)); });
    }
  }

 private:
  // Gloo can't be asked whether a receive has finished, but the atomics show when data arrives.
  struct Farewell {
    std::atomic<size_t> length = 0;
    std::array<char, kMaxFarewellBytes> words{};
  };
  struct Peer {
    Farewell farewell;
    std::atomic<uint64_t> mark = kNoMark;
    std::vector<uint64_t> echoes;
    std::optional<std::string> words;
    WorkPtr listening;
    std::vector<WorkPtr> pending;
  };

  WorkPtr start_send(int peer, int channel, const void* data, size_t bytes) {
    auto tensors = as_tensors(data, bytes);
    return gloo_->send(tensors, peer, channel);
  }
  WorkPtr start_receive(int peer, int channel, void* data, size_t bytes) {
    auto tensors = as_tensors(data, bytes);
    return gloo_->recv(tensors, peer, channel);
  }

  template <typename Body>
  void for_each_peer(const Body& body) {
    const std::lock_guard lock(mutex_);
    for (int rank = 0; rank < gloo_->getSize(); ++rank) {
      if (rank != gloo_->getRank()) unless_gone([&] { body(rank, peers_[rank]); });
    }
  }

  int interfaces_ = interface_count();
  GlooSockets sockets_;
  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::atomic<uint64_t> mark_ = 0;
  Farewell farewell_;
  std::mutex mutex_;
  std::vector<Peer> peers_;
};

}  // namespace

std::shared_ptr<Transport> connect_gloo(
    const std::function<c10::intrusive_ptr<c10d::Backend>()>& make_gloo) {
  return std::make_shared<GlooTransport>(make_gloo);
}

}  // namespace anynpu::torch_ext
