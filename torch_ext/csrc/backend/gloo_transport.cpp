// Gloo offers sends, receives and blocking waits. The rest is built on three of its habits: a
// started message moves on Gloo's own thread, a connection that ends fails its pending receives,
// and a wait that times out ends all connections of its tag's network interface.
#include "backend/gloo_transport.h"

#include <ATen/ops/from_blob.h>
#include <c10/util/ScopeExit.h>
#include <sched.h>

#include <algorithm>
#include <array>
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
constexpr milliseconds kRestOfNotice{1000};
constexpr uint64_t kNoMark = UINT64_MAX;

// The transports on one mesh. Each has a range of Gloo's tags for its channels, and a mark.
constexpr int kTransports = 2;

// Gloo gives a tag the interface `tag % interfaces`, so the last two start runs with one for each.
constexpr int kMostInterfaces = 1024;
enum MeshTag : int {
  kNotice = kTransports * Transport::kChannels,
  kMarks,
  kEchoes = kMarks + kTransports,
  kNeverSent = kEchoes + kMostInterfaces,
};

// As ProcessGroupGloo counts them.
int interface_count() {
  const char* names = std::getenv("GLOO_SOCKET_IFNAME");
  return names == nullptr ? 1
                          : 1 + static_cast<int>(std::ranges::count(std::string_view(names), ','));
}

class GlooOperation final : public Transport::Operation {
 public:
  explicit GlooOperation(WorkPtr work) : work_(std::move(work)) {}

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
c10::intrusive_ptr<c10d::Backend> with_batch_threads(const GlooConnections::MakeGloo& make_gloo) {
  const sched_param no_priority{};
  const bool changed =
      sched_getscheduler(0) == SCHED_OTHER && sched_setscheduler(0, SCHED_BATCH, &no_priority) == 0;
  const auto restore = c10::make_scope_exit([&] {
    if (changed) sched_setscheduler(0, SCHED_OTHER, &no_priority);
  });
  return make_gloo();
}

}  // namespace

// The connections to all peers. Its methods are Transport's, with the transport's index.
class GlooMesh {
 public:
  explicit GlooMesh(const GlooConnections::MakeGloo& make_gloo)
      : gloo_(with_batch_threads(make_gloo)), peers_(gloo_->getSize()) {
    // These sends stay pending until the peer asks, which then needs no thread of ours.
    for_each_peer([&](int rank, GlooPeer& peer) {
      peer.listening = start_receive(rank, kNotice, &peer.notice, sizeof(NoticeBuffer));
      for (int i = 0; i < kTransports; ++i) {
        peer.pending.push_back(start_send(rank, kMarks + i, &marks_[i], sizeof(uint64_t)));
      }
      for (int i = 0; i < interfaces_; ++i) {
        peer.pending.push_back(start_send(rank, kEchoes + i, marks_.data(), sizeof(uint64_t)));
      }
    });
    sockets_.close_in_children();
  }

  WorkPtr start_send(int peer, int tag, const void* data, size_t bytes) {
    auto tensors = as_tensors(data, bytes);
    return gloo_->send(tensors, peer, tag);
  }
  WorkPtr start_receive(int peer, int tag, void* data, size_t bytes) {
    auto tensors = as_tensors(data, bytes);
    return gloo_->recv(tensors, peer, tag);
  }

  void set_mark(int index, uint64_t mark) { marks_[index].store(mark, std::memory_order_relaxed); }

  std::vector<std::optional<uint64_t>> read_marks(int index, milliseconds limit) {
    for_each_peer([&](int rank, GlooPeer& peer) {
      peer.pending.push_back(
          start_receive(rank, kMarks + index, &peer.marks[index], sizeof(uint64_t)));
    });
    std::this_thread::sleep_for(limit);
    std::vector<std::optional<uint64_t>> marks(peers_.size());
    marks[gloo_->getRank()] = marks_[index];
    for_each_peer([&](int rank, const GlooPeer& peer) {
      if (peer.marks[index] != kNoMark) marks[rank] = peer.marks[index];
    });
    return marks;
  }

  void send_notice(std::string_view text) {
    std::call_once(notice_sent_, [&] {
      NoticeBuffer& notice = peers_[gloo_->getRank()].notice;
      {
        const std::lock_guard lock(mutex_);
        std::ranges::copy(marks_, notice.marks.begin());
        notice.length = text.copy(notice.text.data(), notice.text.size());
        peers_[gloo_->getRank()].presence = kSentNotice;
      }
      for_each_peer([&](int rank, GlooPeer& peer) {
        peer.pending.push_back(start_send(rank, kNotice, &notice, sizeof(notice)));
      });
    });
  }

  std::optional<Transport::Notice> notice_of(int index, int rank) {
    const std::lock_guard lock(mutex_);
    GlooPeer& peer = peers_[rank];
    if (rank != gloo_->getRank() && !is_closing_) update_presence(peer);
    if (peer.presence == kConnected) return std::nullopt;
    if (peer.presence == kDisconnected) return Transport::Notice();
    return Transport::Notice{{peer.notice.text.data(), peer.notice.length},
                             peer.notice.marks[index]};
  }

  // A second caller waits for the first: it may free its buffers once this returns.
  void close(milliseconds linger) {
    std::call_once(closed_, [&] {
      // The last look, because afterwards every peer would seem disconnected.
      for_each_peer([](int /*rank*/, GlooPeer& peer) { update_presence(peer); });
      is_closing_ = true;
      disconnect(linger);
    });
  }

 private:
  enum PeerPresence : uint8_t { kConnected, kSentNotice, kDisconnected };

  // Gloo can't be asked whether a receive has finished, but the atomics show when data arrives.
  struct NoticeBuffer {
    std::atomic<size_t> length = 0;
    std::array<uint64_t, kTransports> marks{};
    std::array<char, Transport::kMaxNoticeBytes> text{};
  };
  struct GlooPeer {
    NoticeBuffer notice;
    std::array<std::atomic<uint64_t>, kTransports> marks{kNoMark, kNoMark};
    std::vector<uint64_t> echoes;
    PeerPresence presence = kConnected;
    WorkPtr listening;  // for the notice
    std::vector<WorkPtr> pending;
  };

  static void update_presence(GlooPeer& peer) {
    if (peer.presence != kConnected) return;
    const auto look = [&] {
      if (peer.notice.length == 0) {
        peer.listening->abort();  // so that the wait only looks for an error
        peer.listening->wait(kForever);
      } else {
        peer.listening->wait(kRestOfNotice);
        peer.presence = kSentNotice;
      }
    };
    if (!peer.listening || !unless_gone(look)) peer.presence = kDisconnected;
  }

  // A peer echoes only after it has read all that we wrote before. Closing a socket earlier could
  // drop data that the kernel has yet to send.
  void disconnect(milliseconds linger) {
    const auto deadline = std::chrono::steady_clock::now() + linger;
    const auto wait_for = [&](const WorkPtr& work, milliseconds limit) {
      unless_gone([&] { work->wait(std::max(limit, milliseconds(1))); });
    };
    std::vector<WorkPtr> echoes;
    for_each_peer([&](int rank, GlooPeer& peer) {
      peer.echoes.resize(interfaces_);
      for (int i = 0; i < interfaces_; ++i) {
        echoes.push_back(start_receive(rank, kEchoes + i, &peer.echoes[i], sizeof(uint64_t)));
      }
    });
    for (const WorkPtr& echo : echoes) {
      wait_for(echo, std::chrono::ceil<milliseconds>(deadline - std::chrono::steady_clock::now()));
    }
    // A receive that times out is the only way to make Gloo end its connections.
    char nothing = 0;
    auto tensors = as_tensors(&nothing, 1);
    for (int i = 0; i < interfaces_; ++i) {
      unless_gone(
          [&] { wait_for(gloo_->recvAnysource(tensors, kNeverSent + i), milliseconds(0)); });
    }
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
  std::array<std::atomic<uint64_t>, kTransports> marks_{};
  std::once_flag notice_sent_;
  std::once_flag closed_;
  std::atomic<bool> is_closing_ = false;
  std::mutex mutex_;
  std::vector<GlooPeer> peers_;  // this rank's own entry holds the notice that it has sent
};

namespace {

class GlooTransport final : public Transport {
 public:
  GlooTransport(std::shared_ptr<GlooMesh> mesh, int index)
      : mesh_(std::move(mesh)), index_(index) {}

  std::unique_ptr<Operation> send(int peer, int channel, std::span<const std::byte> data) override {
    return std::make_unique<GlooOperation>(
        mesh_->start_send(peer, tag_of(channel), data.data(), data.size()));
  }
  std::unique_ptr<Operation> receive(int peer, int channel, std::span<std::byte> data) override {
    return std::make_unique<GlooOperation>(
        mesh_->start_receive(peer, tag_of(channel), data.data(), data.size()));
  }
  void set_mark(uint64_t mark) override { mesh_->set_mark(index_, mark); }
  std::vector<std::optional<uint64_t>> read_marks(milliseconds limit) override {
    return mesh_->read_marks(index_, limit);
  }
  void send_notice(std::string_view text) override { mesh_->send_notice(text); }
  std::optional<Notice> notice_of(int rank) override { return mesh_->notice_of(index_, rank); }
  void close(milliseconds linger) override { mesh_->close(linger); }

 private:
  [[nodiscard]] int tag_of(int channel) const { return (index_ * kChannels) + channel; }

  std::shared_ptr<GlooMesh> mesh_;
  int index_;
};

}  // namespace

std::shared_ptr<Transport> GlooConnections::open_transport(const MakeGloo& make_gloo) {
  if (auto mesh = mesh_.lock()) return std::make_shared<GlooTransport>(std::move(mesh), 1);
  auto mesh = std::make_shared<GlooMesh>(make_gloo);
  mesh_ = mesh;
  return std::make_shared<GlooTransport>(std::move(mesh), 0);
}

}  // namespace anynpu::torch_ext
