#include "group/islands/line.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "group/islands/channels.h"

namespace anynpu::group {
namespace {

constexpr uint64_t kSlots = 16;
constexpr size_t kSlotBytes = sizeof(Frame) + Line::kMaxDataBytes;

// The peer may have gone after sending frames that are still to be read.
template <typename Body>
void unless_gone(const Body& body) {
  try {
    body();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a wait on this line finds out
  }
}

}  // namespace

Line::Line(Link& link, int peer) : link_(link), peer_(peer) {
  for (uint64_t i = 0; i < kSlots; ++i)
    listen(std::make_unique_for_overwrite<std::byte[]>(kSlotBytes));
  announce_window();
}

void Line::listen(std::unique_ptr<std::byte[]> memory) {
  unless_gone([&] {
    Transfer transfer = link_.receive(peer_, kFrameChannel, {memory.get(), kSlotBytes});
    incoming_.push_back({std::move(memory), std::move(transfer)});
    ++window_;
  });
}

void Line::announce_window() {
  if (window_ - announced_window_ >= kSlots / 2) unless_gone([&] { send({}); });
}

void Line::send(Frame frame, std::span<const std::byte> data) {
  frame.window = announced_window_ = window_;
  const size_t bytes = sizeof(frame) + data.size();
  auto memory = std::make_unique_for_overwrite<std::byte[]>(bytes);
  std::memcpy(memory.get(), &frame, sizeof(frame));
  std::ranges::copy(data, memory.get() + sizeof(frame));
  Transfer transfer = link_.send(peer_, kFrameChannel, {memory.get(), bytes});
  outgoing_.push_back({std::move(memory), std::move(transfer)});
  ++sent_;
}

std::pair<Frame, std::span<const std::byte>> Line::read() {
  const std::byte* memory = incoming_.front().memory.get();
  Frame frame;
  std::memcpy(&frame, memory, sizeof(frame));
  peer_window_ = frame.window;
  while (!outgoing_.empty() && sent_ - outgoing_.size() + kSlots < peer_window_)
    outgoing_.pop_front();
  return {frame, {memory + sizeof(frame), frame.kind == Frame::Kind::kMessage ? frame.bytes : 0}};
}

void Line::pop() {
  auto memory = std::move(incoming_.front().memory);
  incoming_.pop_front();
  listen(std::move(memory));
  announce_window();
}

}  // namespace anynpu::group
