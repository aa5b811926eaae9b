#include "backend/gloo_transport.h"

#include <ATen/ops/from_blob.h>

#include <limits>
#include <mutex>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <utility>
#include <vector>

namespace anynpu::torch_ext {
namespace {

// A timeout in Gloo closes all connections, so it must never come.
constexpr std::chrono::milliseconds kForever = std::chrono::years(100);
// Nothing is ever sent on it.
constexpr int kSilentChannel = std::numeric_limits<int>::max();

class GlooRequest final : public Transport::Request {
 public:
  explicit GlooRequest(c10::intrusive_ptr<c10d::Work> work) : work_(std::move(work)) {}

  bool wait() override { return work_->wait(kForever); }
  void wake() override { work_->abort(); }

 private:
  c10::intrusive_ptr<c10d::Work> work_;
};

std::vector<at::Tensor> as_tensors(std::span<const std::byte> data) {
  return {at::from_blob(const_cast<std::byte*>(data.data()), {static_cast<int64_t>(data.size())},
                        at::kByte)};
}

class GlooTransport final : public Transport {
 public:
  explicit GlooTransport(c10::intrusive_ptr<c10d::Backend> gloo)
      : gloo_(std::move(gloo)), probes_(gloo_->getSize()) {}

  std::unique_ptr<Request> send(int peer, int channel, std::span<const std::byte> data) override {
    auto tensors = as_tensors(data);
    return std::make_unique<GlooRequest>(gloo_->send(tensors, peer, channel));
  }

  std::unique_ptr<Request> receive(int peer, int channel, std::span<std::byte> data) override {
    auto tensors = as_tensors(data);
    return std::make_unique<GlooRequest>(peer == kAnyPeer ? gloo_->recvAnysource(tensors, channel)
                                                          : gloo_->recv(tensors, peer, channel));
  }

  // Gloo has no such query, but it fails the pending receives of a connection that ends.
  bool is_connected(int peer) override {
    const std::lock_guard lock(probe_mutex_);
    try {
      auto& probe = probes_[peer];
      if (!probe) probe = receive(peer, kSilentChannel, {&probe_byte_, 1});
      probe->wake();
      probe->wait();
      return true;
    } catch (const std::exception&) {
      return false;
    }
  }

 private:
  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::mutex probe_mutex_;
  std::byte probe_byte_{};
  std::vector<std::unique_ptr<Request>> probes_;
};

}  // namespace

std::shared_ptr<Transport> connect_gloo(
    const std::function<c10::intrusive_ptr<c10d::Backend>()>& make_gloo) {
  return std::make_shared<GlooTransport>(make_gloo());
}

}  // namespace anynpu::torch_ext
