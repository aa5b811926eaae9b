#include "sim_engine/communicator.h"

#include <algorithm>
#include <future>
#include <random>
#include <set>
#include <thread>

#include "sim_engine/mesh.h"

namespace sim {
namespace {

std::string label_of(const Collective& collective) {
  constexpr std::array kOps{"sum", "product", "max", "min"};
  return std::format(
      "{} of {} {}, op {}, root {}", collective.name, collective.count, name_of(collective.type),
      collective.reduce ? kOps.at(size_t(*collective.reduce)) : "none", collective.root);
}

std::string label_of(const Message& message) {
  return std::format("{} bytes of {}", message.buffer.size, name_of(message.type));
}

void require_agreement(const std::string& mine, const Frame& theirs, int peer) {
  if (theirs.label == mine) return;
  refuse(Fault::kMismatch, "this rank runs '{}' but rank {} runs '{}'", mine, peer, theirs.label);
}

void deliver(const Frame& frame, const Buffer& to) {
  std::copy_n(frame.payload.data, to.size, to.data);
}

void fold(const std::vector<Frame>& frames, const Collective& collective) {
  const auto as_tensor = [&](const Buffer& buffer) {
    const auto count = int64_t(buffer.size / bytes_of(collective.type));
    return Tensor{.buffer = buffer, .type = collective.type, .shape = {count}, .strides = {1}};
  };
  const Binary how{.op = *collective.reduce, .propagate_nan = number_setting("drop_nan", 0) == 0};
  const Tensor result = as_tensor(collective.recv[0]);
  deliver(frames[0], result.buffer);
  for (size_t peer = 1; peer < frames.size(); ++peer) {
    binary(how, result, as_tensor(frames[peer].payload), result);
  }
}

// The link starts once the last rank has come.
void occupy_link(Clock::time_point start, size_t bytes) {
  const double gbps = number_setting("link_gbps", 0);
  const double nanoseconds =
      (number_setting("link_us", 0) * 1e3) + (gbps > 0 ? double(bytes) / gbps : 0);
  std::this_thread::sleep_until(start + std::chrono::duration<double, std::nano>(nanoseconds));
}

// `single` may be exactly `in_place`, and must be apart from the rest.
void require_apart(const Buffer& single, const std::vector<Buffer>& parts, const Buffer& in_place) {
  if (single.is(in_place)) return;
  for (const Buffer& part : parts) require(!single.overlaps(part), "send and recv overlap");
}

}  // namespace

std::string Communicator::new_id() {
  std::random_device random;
  return std::format("{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random());
}

Communicator::Communicator(const std::string& id, int rank, int size, int device)
    : rank_(rank), size_(size), device_(device) {
  require_rank(rank);
  mesh_ = std::make_unique<Mesh>(id, rank, size);
  if (text_setting("enqueue_blocks", "never") != "never") {
    link_mesh_ = std::make_unique<Mesh>(id + "/links", rank, size);
  }
}

std::vector<std::shared_ptr<Communicator>> Communicator::create_all(std::span<const int> devices) {
  for (const int device : devices) {
    require(device >= 0 && device < device_count(), "no such device", Fault::kNoSuchDevice);
  }
  require(std::set(devices.begin(), devices.end()).size() == devices.size(),
          "a device is listed twice");
  const std::string id = new_id();
  const int size = int(devices.size());
  std::vector<std::future<std::shared_ptr<Communicator>>> joining(size);
  for (int rank = 0; rank < size; ++rank) {
    joining[rank] = std::async(std::launch::async, [&, rank] {
      return std::make_shared<Communicator>(id, rank, size, devices[rank]);
    });
  }
  std::vector<std::shared_ptr<Communicator>> ranks(size);
  std::ranges::transform(joining, ranks.begin(), [](auto& future) { return future.get(); });
  return ranks;
}

Communicator::~Communicator() {
  abort();
  for (const Mark& mark : marks_) mark.wait();
}

void Communicator::require_rank(int rank) const {
  if (rank < 0 || rank >= size_) refuse(Fault::kInvalidArgument, "no rank {} in {}", rank, size_);
}

void Communicator::submit(std::function<void()> work, Stream& stream) {
  require_current(device_, "the communicator");
  require_current(stream.device(), "the stream");
  stream.wait_for_room();
  const std::scoped_lock lock(mutex_);
  const auto in_turn = [this, ticket = queued_++, work = std::move(work)] {
    std::unique_lock state(mutex_);
    if (ticket != finished_ && !failure_) flag("a communicator is busy on two streams");
    std::optional<Failure> failure = failure_;
    state.unlock();
    try {
      const std::scoped_lock alone(running_);
      if (!failure) work();
    } catch (const Failure& error) {
      failure = error;
      mesh_->close();
    }
    state.lock();
    ++finished_;
    if (!failure_) failure_ = failure;
    if (failure && failure_->fault() != Fault::kAborted) throw Failure(*failure_);
  };
  const Mark mark = stream.enqueue(in_turn, {.meets_peers = true});
  std::erase_if(marks_, [&](const Mark& older) { return older.queue == mark.queue; });
  marks_.push_back(mark);
}

void Communicator::set_up_links(const std::string& kind, const std::set<int>& peers) {
  if (!link_mesh_) return;
  const bool always = text_setting("enqueue_blocks", "never") == "always";
  std::vector<int> awaited;
  for (const int peer : peers) {
    if (peer == rank_ || !(links_.emplace(kind, peer).second || always)) continue;
    link_mesh_->post(peer, Channel::kCollective, kind);
    awaited.push_back(peer);
  }
  link_mesh_->wait([&] {
    std::erase_if(awaited, [&](int peer) {
      return link_mesh_->has(peer, Channel::kCollective) &&
             (link_mesh_->take(peer, Channel::kCollective), true);
    });
    return awaited;
  });
}

void Communicator::enqueue(Collective collective, Stream& stream) {
  std::set<int> everyone;
  for (int peer = 0; peer < size_; ++peer) everyone.insert(peer);
  set_up_links(collective.name, everyone);
  collective.send.resize(size_);
  collective.recv.resize(size_);
  submit([this, collective = std::move(collective)] { run(collective); }, stream);
}

void Communicator::transfer(std::vector<Message> messages, Stream& stream) {
  std::set<int> peers;
  for (const Message& message : messages) require_rank(*peers.insert(message.peer).first);
  set_up_links("messages", peers);
  submit([this, messages = std::move(messages)] { run(messages); }, stream);
}

void Communicator::run(const Collective& collective) {
  const std::string label = label_of(collective);
  size_t sent = 0;
  for (int peer = 0; peer < size_; ++peer) {
    mesh_->post(peer, Channel::kCollective, label, collective.send[peer]);
    if (peer != rank_) sent += collective.send[peer].size;
  }
  mesh_->wait([&] {
    std::vector<int> missing;
    for (int peer = 0; peer < size_; ++peer) {
      if (!mesh_->has(peer, Channel::kCollective)) missing.push_back(peer);
    }
    return missing;
  });
  std::vector<Frame> frames;
  for (int peer = 0; peer < size_; ++peer) {
    const Frame& frame = frames.emplace_back(mesh_->take(peer, Channel::kCollective));
    require_agreement(label, frame, peer);
    const size_t expected = collective.recv[collective.reduce ? 0 : peer].size;
    if (frame.payload.size != expected) {
      refuse(Fault::kMismatch, "{}: rank {} sent {} bytes; expected {}", collective.name, peer,
             frame.payload.size, expected);
    }
  }
  if (collective.reduce) {
    fold(frames, collective);
  } else {
    for (int peer = 0; peer < size_; ++peer) deliver(frames[peer], collective.recv[peer]);
  }
  occupy_link(std::ranges::max(frames, {}, &Frame::sent).sent, sent);
}

void Communicator::run(const std::vector<Message>& messages) {
  auto start = Clock::now();
  size_t sent = 0;
  std::vector<const Message*> pending;
  for (const Message& message : messages) {
    pending.push_back(&message);
    if (!message.is_send) continue;
    mesh_->post(message.peer, Channel::kMessage, label_of(message), message.buffer);
    if (message.peer != rank_) sent += message.buffer.size;
  }
  std::vector<std::pair<const Message*, Frame>> matched;
  std::set<std::pair<int, Channel>> stalled;  // so that no message overtakes an earlier one
  const auto match = [&](const Message* message) {
    const Channel channel = message->is_send ? Channel::kReceipt : Channel::kMessage;
    if (!mesh_->has(message->peer, channel)) stalled.emplace(message->peer, channel);
    if (stalled.contains({message->peer, channel})) return false;
    matched.emplace_back(message, mesh_->take(message->peer, channel));
    if (!message->is_send) mesh_->post(message->peer, Channel::kReceipt, label_of(*message));
    return true;
  };
  mesh_->wait([&] {
    // A receive from the rank itself lets an earlier send finish.
    do {
      stalled.clear();
    } while (std::erase_if(pending, match) != 0);
    std::vector<int> missing(pending.size());
    std::ranges::transform(pending, missing.begin(), &Message::peer);
    return missing;
  });
  for (const auto& [message, frame] : matched) {
    require_agreement(label_of(*message), frame, message->peer);
    if (!message->is_send) deliver(frame, message->buffer);
    start = std::max(start, frame.sent);
  }
  occupy_link(start, sent);
}

std::vector<Buffer> Communicator::parts(const void* address, size_t bytes_each) const {
  const Buffer whole = device_buffer(address, bytes_each * size_);
  std::vector<Buffer> parts(size_);
  for (int rank = 0; rank < size_; ++rank) parts[rank] = whole.part(rank * bytes_each, bytes_each);
  return parts;
}

void Communicator::barrier(Stream& stream) { enqueue({.name = "barrier"}, stream); }

void Communicator::broadcast(const void* send, void* recv, size_t count, Type type, int root,
                             Stream& stream) {
  require_rank(root);
  Collective collective{.name = "broadcast", .type = type, .count = count, .root = root};
  collective.recv.resize(size_);
  const Buffer& to = collective.recv[root] = device_buffer(recv, bytes_of(type, count));
  if (rank_ == root) collective.send.assign(size_, device_buffer(send, to.size));
  if (rank_ == root) require_apart(to, collective.send, collective.send[0]);
  enqueue(std::move(collective), stream);
}

void Communicator::all_reduce(const void* send, void* recv, size_t count, Type type, Reduce op,
                              Stream& stream) {
  Collective collective{.name = "all_reduce", .type = type, .count = count, .reduce = op};
  collective.send.assign(size_, device_buffer(send, bytes_of(type, count)));
  collective.recv = {device_buffer(recv, bytes_of(type, count))};
  require_apart(collective.recv[0], collective.send, collective.send[0]);
  enqueue(std::move(collective), stream);
}

void Communicator::reduce(const void* send, void* recv, size_t count, Type type, Reduce op,
                          int root, Stream& stream) {
  require_rank(root);
  Collective collective{.name = "reduce", .type = type, .count = count, .reduce = op, .root = root};
  collective.send.resize(size_);
  collective.send[root] = device_buffer(send, bytes_of(type, count));
  collective.recv = {device_buffer(recv, rank_ == root ? bytes_of(type, count) : 0)};
  require_apart(collective.recv[0], collective.send, collective.send[root]);
  enqueue(std::move(collective), stream);
}

void Communicator::all_gather(const void* send, void* recv, size_t count, Type type,
                              Stream& stream) {
  Collective collective{.name = "all_gather", .type = type, .count = count};
  collective.send.assign(size_, device_buffer(send, bytes_of(type, count)));
  collective.recv = parts(recv, bytes_of(type, count));
  require_apart(collective.send[0], collective.recv, collective.recv[rank_]);
  enqueue(std::move(collective), stream);
}

void Communicator::reduce_scatter(const void* send, void* recv, size_t count, Type type, Reduce op,
                                  Stream& stream) {
  Collective collective{.name = "reduce_scatter", .type = type, .count = count, .reduce = op};
  collective.send = parts(send, bytes_of(type, count));
  collective.recv = {device_buffer(recv, bytes_of(type, count))};
  require_apart(collective.recv[0], collective.send, collective.send[rank_]);
  enqueue(std::move(collective), stream);
}

void Communicator::scatter(const void* send, void* recv, size_t count, Type type, int root,
                           Stream& stream) {
  require_rank(root);
  Collective collective{.name = "scatter", .type = type, .count = count, .root = root};
  collective.send = parts(send, rank_ == root ? bytes_of(type, count) : 0);
  collective.recv.resize(size_);
  collective.recv[root] = device_buffer(recv, bytes_of(type, count));
  require_apart(collective.recv[root], collective.send, collective.send[rank_]);
  enqueue(std::move(collective), stream);
}

void Communicator::all_to_all(const void* send, void* recv, size_t count, Type type,
                              Stream& stream) {
  Collective collective{.name = "all_to_all", .type = type, .count = count};
  collective.send = parts(send, bytes_of(type, count));
  collective.recv = parts(recv, bytes_of(type, count));
  for (const Buffer& part : collective.send) require_apart(part, collective.recv, {});
  enqueue(std::move(collective), stream);
}

Mark Communicator::mark() const {
  const std::scoped_lock lock(mutex_);
  return marks_.empty() ? Mark() : marks_.back();
}

std::optional<Failure> Communicator::failure() const {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

void Communicator::abort() {
  {
    const std::scoped_lock lock(mutex_);
    failure_ = Failure(Fault::kAborted, "the communicator was aborted");
  }
  mesh_->close();
  if (link_mesh_) link_mesh_->close();
}

}  // namespace sim
