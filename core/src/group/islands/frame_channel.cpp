#include "group/islands/frame_channel.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "group/islands/channels.h"

namespace anynpu::group {
namespace {

constexpr uint64_t kFrameBuffers = 16;
constexpr size_t kFrameBytes = sizeof(Frame) + FrameChannel::kMaxDataBytes;

// The peer may have gone after sending frames that are still to be read.
template <typename Body>
void unless_gone(const Body& body) {
  try {
    body();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next wait finds out
  }
}

}  // namespace

FrameChannel::FrameChannel(PeerMonitor& monitor, int peer) : monitor_(monitor), peer_(peer) {
  for (uint64_t i = 0; i < kFrameBuffers; ++i)
    listen(std::make_unique_for_overwrite<std::byte[]>(kFrameBytes));
  announce_window();
}

void FrameChannel::listen(std::unique_ptr<std::byte[]> memory) {
  unless_gone([&] {
    Transfer transfer = monitor_.receive(peer_, kFrameChannel, {memory.get(), kFrameBytes});
    incoming_.push_back({std::move(memory), std::move(transfer)});
    ++window_;
  });
}

void FrameChannel::announce_window() {
  if (window_ - announced_window_ >= kFrameBuffers / 2) unless_gone([&] { send({}); });
}

void FrameChannel::send(const MessageHeader& header, std::span<const std::byte> data) {
  const Frame frame{header, window_};
  announced_window_ = window_;
  const size_t bytes = sizeof(frame) + data.size();
  auto memory = std::make_unique_for_overwrite<std::byte[]>(bytes);
  std::memcpy(memory.get(), &frame, sizeof(frame));
  std::ranges::copy(data, memory.get() + sizeof(frame));
  Transfer transfer = monitor_.send(peer_, kFrameChannel, {memory.get(), bytes});
  outgoing_.push_back({std::move(memory), std::move(transfer)});
  ++sent_;
}

std::pair<MessageHeader, std::span<const std::byte>> FrameChannel::read() {
  const std::byte* memory = incoming_.front().memory.get();
  Frame frame;
  std::memcpy(&frame, memory, sizeof(frame));
  peer_window_ = frame.window;
  while (!outgoing_.empty() && sent_ - outgoing_.size() + kFrameBuffers < peer_window_)
    outgoing_.pop_front();
  return {frame.header, {memory + sizeof(frame), frame.header.payload_bytes()}};
}

void FrameChannel::pop() {
  auto memory = std::move(incoming_.front().memory);
  incoming_.pop_front();
  listen(std::move(memory));
  announce_window();
}

}  // namespace anynpu::group
