#include "group/device/device_messages.h"

#include <utility>

#include "group/device/message_tags.h"

namespace anynpu::group {
namespace {

// Past this, a small send ends only when the host engine has taken it.
constexpr size_t kMostBufferedBytes = 32 << 20;
// What a buffered send costs beside its data.
constexpr size_t kBytesOfBookkeeping = 512;

size_t buffer_bytes(const Message& message) {
  return message.buffer.count * size_of(message.dtype);
}

}  // namespace

struct DeviceMessages::Header {
  [[nodiscard]] size_t bytes() const { return count * size_of(dtype); }
  [[nodiscard]] bool is_small() const { return bytes() <= kLargestSmallMessage; }

  uint64_t number;
  uint64_t count;
  const void* data;  // for a message to the rank itself
  anynpu_dtype dtype;
  int32_t padding;
};

// Ends exactly once, at the latest when nothing refers to it any more.
class DeviceMessages::Pending {
 public:
  Pending(const Message& message, const Context& context, std::shared_ptr<MessageCounters> shared)
      : message(message),
        timeout(context.timeout),
        ready(std::in_place, *context.plugin, context.device),
        tracker_(WorkTracker::of(context)),
        counters_(std::move(shared)) {}
  Pending(const Pending&) = delete;
  Pending& operator=(const Pending&) = delete;
  ~Pending() {
    counters_->buffered_bytes -= buffered_bytes;
    if (done) end(std::make_exception_ptr(Error(ANYNPU_ABORTED, "the group has been destroyed")));
  }

  void end(const std::exception_ptr& error) {
    if (has_ended_.exchange(true)) return;
    if (error && !counters_->is_closing) {
      counters_->timelines->was_raised = true;
      if (message.is_send == 0)
        tracker_.lose(message.buffer.data, buffer_bytes(message), to_error(error));
    }
    if (is_large) --counters_->large_messages;
    std::exchange(done, nullptr)(message.peer, error);
  }

  Message message;
  Milliseconds timeout;
  MessageDone done;
  std::optional<Event> ready;
  Header header{};
  std::vector<std::byte> payload;
  size_t buffered_bytes = 0;
  bool is_large = false;

 private:
  WorkTracker& tracker_;
  std::shared_ptr<MessageCounters> counters_;
  std::atomic<bool> has_ended_ = false;
};

DeviceMessages::DeviceMessages(const Plugin& plugin, int device,
                               std::shared_ptr<GroupHealth> health, bool is_one_process)
    : plugin_(plugin),
      device_(device),
      health_(std::move(health)),
      is_one_process_(is_one_process),
      worker_("anynpu-messages", plugin, device) {}

DeviceMessages::~DeviceMessages() {
  counters_->is_closing = true;
  worker_.stop(kLongestTimeout);  // its steps use this object, and none waits for a peer
  if (counters_->large_messages > 0) {
    health_->fail({ANYNPU_ABORTED, "the group was destroyed with unfinished messages"});
  }
}

Route DeviceMessages::post(const Message& message, const Context& context, MessageDone done) {
  health_->check();
  const auto pending = std::make_shared<Pending>(message, context, counters_);
  {
    WorkTracker::Launch launch(context);
    if (message.is_send != 0) launch.reads(message.buffer.data, buffer_bytes(message));
    pending->ready->record(context.stream);
  }
  pending->done = std::move(done);
  if (message.is_send != 0) {
    worker_.post([this, pending] { take_step(&DeviceMessages::wait_until_ready, pending); });
  } else {
    post_on_host(pending,
                 {0, message.peer, message.tag, ANYNPU_UINT8, {&pending->header, sizeof(Header)}},
                 &DeviceMessages::check_header);
  }
  return buffer_bytes(message) <= kLargestSmallMessage ? Route::kHost : Route::kNative;
}

void DeviceMessages::progress(const std::function<bool()>& finished, Milliseconds at_most) {
  for (const Backoff backoff; !finished(); backoff.pause()) {
    health_->host().progress(finished, Milliseconds(0));
    if (backoff.elapsed() < at_most) continue;
    // A transfer may be stuck in the SDK, and its message then never ends.
    if (at_most >= kPollInterval && !finished()) health_->check();
    return;
  }
}

// The callback refers to this object only through the worker, which stops before it goes.
void DeviceMessages::post_on_host(const PendingPtr& pending, Message message, Step next) {
  const auto done = [this, inbox = worker_.inbox(), pending, next](
                        int peer, const std::exception_ptr& error) {
    if (error) {
      inbox->post([this, error] { health_->fail(to_error(error)); });
      pending->end(error);
    } else if (next != nullptr) {
      inbox->post([=, this] {
        pending->message.peer = peer;
        take_step(next, pending);
      });
    }
  };
  try {
    health_->host().post(message, {.plugin = &host_plugin(), .timeout = pending->timeout}, done);
  } catch (...) {
    done(message.peer, std::current_exception());
  }
}

void DeviceMessages::take_step(Step step, const PendingPtr& pending) noexcept {
  try {
    health_->check();
    (this->*step)(pending);
  } catch (...) {
    pending->end(std::make_exception_ptr(health_->fail(to_error(std::current_exception()))));
  }
}

// ---- Waiting for the stream ----

void DeviceMessages::wait_until_ready(const PendingPtr& pending) {
  const Message& message = pending->message;
  not_ready_[{message.is_send, message.peer, message.tag}].push_back(pending);
  if (!polling_) worker_.post([this] { poll_ready(); });
  polling_.emplace();
}

void DeviceMessages::poll_ready() {
  for (auto entry = not_ready_.begin(); entry != not_ready_.end();) {
    std::deque<PendingPtr>& queue = entry->second;
    for (; !queue.empty(); queue.pop_front()) {
      const PendingPtr& pending = queue.front();
      try {
        if (!health_->is_broken() && !pending->ready->done()) break;
      } catch (const Error& error) {
        health_->fail(error);
      }
      pending->ready.reset();
      take_step(pending->message.is_send != 0 ? &DeviceMessages::send : &DeviceMessages::receive,
                pending);
    }
    entry = queue.empty() ? not_ready_.erase(entry) : std::next(entry);
  }
  if (not_ready_.empty()) return polling_.reset();
  worker_.inbox()->nap(polling_->next());
  worker_.post([this] { poll_ready(); });
}

// ---- Sending ----

void DeviceMessages::send(const PendingPtr& pending) {
  const auto [is_send, peer, tag, dtype, buffer] = pending->message;
  Header& header = pending->header = {next_number_++, buffer.count, buffer.data, dtype};
  if (header.is_small()) {
    pending->payload.resize(header.bytes());
    copy_and_wait(pending->payload.data(), buffer.data, header.bytes(), ANYNPU_DEVICE_TO_HOST);
  } else if (peer == health_->host().rank()) {
    post_on_host(pending, {0, peer, acceptance_tag(header.number), ANYNPU_UINT8},
                 &DeviceMessages::finish);
  } else {
    hand_to_channel(pending);
  }
  post_on_host(pending, {1, peer, tag, ANYNPU_UINT8, {&header, sizeof(Header)}}, nullptr);
  if (!header.is_small()) return;

  pending->buffered_bytes = header.bytes() + kBytesOfBookkeeping;
  const bool has_room =
      (counters_->buffered_bytes += pending->buffered_bytes) <= kMostBufferedBytes;
  post_on_host(pending,
               {1,
                peer,
                payload_tag(header.number),
                ANYNPU_UINT8,
                {pending->payload.data(), header.bytes()}},
               &DeviceMessages::finish);
  if (has_room) pending->end(nullptr);
}

// ---- Receiving ----

void DeviceMessages::check_header(const PendingPtr& pending) {
  const Header& header = pending->header;
  const Message& message = pending->message;
  const Place& place = health_->host().place();
  check_fits(header.dtype, header.bytes(), message, place);
  // As with the vendors' libraries, for which programs without tags are written.
  if (message.tag == 0 && header.count != message.buffer.count) {
    fail(ANYNPU_MISMATCH,
         "the ranks disagree: rank {0} sent {2}[{3}]; rank {1} asked to receive {2}[{4}], and on a "
         "card a message without a tag must fill its receive",
         place.labels[message.peer], place.labels[place.rank], name_of(message.dtype), header.count,
         message.buffer.count);
  }
  wait_until_ready(pending);
}

void DeviceMessages::receive(const PendingPtr& pending) {
  const Header& header = pending->header;
  Message& message = pending->message;
  message.buffer.count = header.count;
  if (header.is_small()) {
    pending->payload.resize(header.bytes());
    const Span payload{pending->payload.data(), header.bytes()};
    post_on_host(pending, {0, message.peer, payload_tag(header.number), ANYNPU_UINT8, payload},
                 &DeviceMessages::upload);
  } else if (message.peer == health_->host().rank()) {
    copy_and_wait(message.buffer.data, header.data, header.bytes(), ANYNPU_DEVICE_TO_DEVICE);
    post_on_host(pending, {1, message.peer, acceptance_tag(header.number), ANYNPU_UINT8},
                 &DeviceMessages::finish);
  } else {
    hand_to_channel(pending);
  }
}

void DeviceMessages::upload(const PendingPtr& pending) {
  copy_and_wait(pending->message.buffer.data, pending->payload.data(), pending->payload.size(),
                ANYNPU_HOST_TO_DEVICE);
  finish(pending);
}

// ---- Both ----

void DeviceMessages::finish(const PendingPtr& pending) { pending->end(nullptr); }

void DeviceMessages::hand_to_channel(const PendingPtr& pending) {
  const int peer = pending->message.peer;
  PairChannel& channel =
      channels_.try_emplace(peer, plugin_, device_, health_, peer, is_one_process_).first->second;
  pending->is_large = true;
  ++counters_->large_messages;
  channel.add({pending->message, pending->header.number, pending->timeout,
               [pending](const std::exception_ptr& error) { pending->end(error); }});
}

void DeviceMessages::copy_and_wait(void* to, const void* from, size_t bytes,
                                   anynpu_copy_kind kind) {
  if (bytes == 0) return;
  if (!copy_stream_) copy_stream_.emplace(plugin_, device_, true);
  copy_bytes(copy_stream_->context(), to, from, bytes, kind);
  synchronize(copy_stream_->context());
}

}  // namespace anynpu::group
