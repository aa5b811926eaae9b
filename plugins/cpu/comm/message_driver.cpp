#include "plugins/cpu/comm/message_driver.h"

#include <pthread.h>

namespace anynpu::cpu {
namespace {

// Waking the background thread for each message would cost more than the message. So while
// messages come and go, it looks for them this often instead.
constexpr std::chrono::milliseconds kTakeOverDelay{1};

PostedMessage with_callbacks(PostedMessage posted, const anynpu_completion& completion) {
  posted.done = [user = completion.user, done = completion.done](int peer,
                                                                 const std::exception_ptr& error) {
    if (!error) return done(user, ANYNPU_OK, nullptr, peer);
    try {
      std::rethrow_exception(error);
    } catch (const Error& failure) {
      done(user, failure.status(), failure.what(), peer);
    }
  };
  if (completion.claim != nullptr) {
    posted.claim = [user = completion.user, claim = completion.claim] { return claim(user) != 0; };
  }
  return posted;
}

}  // namespace

void MessageDriver::check(const anynpu_message& message, bool any_source) const {
  const int lowest = any_source && message.is_send == 0 ? ANYNPU_ANY_SOURCE : 0;
  if (message.peer < lowest || message.peer >= peers_->size()) {
    fail(ANYNPU_INVALID_ARGUMENT, "a message's peer is {}; expected 0 to {}", message.peer,
         peers_->size() - 1);
  }
  if (message.dtype < 0 || message.dtype >= std::ssize(kDtypes)) {
    fail(ANYNPU_UNSUPPORTED, "the cpu plugin does not know dtype {}", int{message.dtype});
  }
  peers_->check();
}

// Runs `body` on the messages under the lock, and then the completions that it made due.
template <typename Body>
void MessageDriver::update(const Body& body) {
  std::vector<EndedMessage> ended;
  {
    const std::lock_guard lock(mutex_);
    body();
    ended = messages_.take_ended();
    pending_.store(messages_.pending());
  }
  for (const EndedMessage& message : ended) message.report();
  // Another thread may be waiting for one of these.
  if (!ended.empty()) peers_->wake_message_driver(peers_->rank());
}

void MessageDriver::post(const anynpu_message& message, const anynpu_completion& completion,
                         int64_t timeout_ms) {
  check(message, true);
  start_thread();
  peers_->note_cpu();
  update([&] {
    messages_.add(with_callbacks({message, message.tag, timeout_ms}, completion));
    messages_.advance();
  });
  if (waiting_callers_.load() > 0) peers_->wake_message_driver(peers_->rank());
  request_thread();
}

// Changes whenever there may be something new to do.
uint64_t MessageDriver::event_count() const {
  uint64_t sum = peers_->self().message_events.load();
  for (int peer = 0; peer < peers_->size(); ++peer) {
    sum += peers_->segment().ring(peer, peers_->rank()).written.load();
  }
  return sum;
}

void MessageDriver::drive(const std::function<bool()>& finished, Clock::time_point until) {
  while (!finished()) {
    const uint64_t seen = event_count();
    const auto now = Clock::now();
    bool moved = false;
    int peer = -1;
    update([&] {
      moved = messages_.advance();
      const bool thorough = now >= next_full_check_;
      if (thorough) next_full_check_ = now + kPollInterval;
      if (thorough || !moved) messages_.check_peers(thorough);
      peer = messages_.likely_peer();
    });
    if (now >= until) return;
    const auto has_changed = [&] { return event_count() != seen; };
    if (moved || finished() || peers_->spin(peer, has_changed)) continue;
    peers_->self().on_message.sleep_unless(has_changed,
                                           std::min<Clock::duration>(kPollInterval, until - now));
    peers_->note_cpu();
  }
}

void MessageDriver::progress(const std::function<bool()>& finished, int64_t wait_ms) {
  if (peers_->inherited()) peers_->check();
  ++waiting_callers_;
  drive(finished, deadline_after(wait_ms));
  --waiting_callers_;
  request_thread();
}

void MessageDriver::transfer(std::span<const anynpu_message> messages, const anynpu_call& call) {
  for (const anynpu_message& message : messages) check(message, false);
  std::atomic<size_t> unfinished = messages.size();
  std::atomic<bool> has_failed = false;
  const auto done = [&](int /*peer*/, const std::exception_ptr& error) {
    if (error) has_failed = true;
    --unfinished;
  };
  update([&] {
    for (Message message : messages) {
      message.tag = 0;
      messages_.add({message, PostedMessage::kExactLengthTag, call.timeout_ms, done});
    }
  });
  const auto finished = [&] { return unfinished == 0; };
  while (true) {
    progress(finished, kPollInterval.count());
    if (finished()) break;
    if (call.interrupted != nullptr && call.interrupted(call.user) != 0) {
      peers_->break_with(peers_->interruption());
    }
  }
  if (has_failed) throw peers_->failure();
}

void MessageDriver::start_thread() {
  std::call_once(started_, [&] {
    // The thread shares ownership, because a completion that it runs may destroy the communicator.
    thread_ = std::thread([self = shared_from_this()] { self->run_thread(); });
    pthread_setname_np(thread_.native_handle(), "anynpu-rings");
  });
}

void MessageDriver::request_thread() {
  if (pending_.load() == 0) return;
  is_requested_.store(true);
  if (!is_asleep_.load()) return;
  const std::lock_guard lock(sleep_mutex_);
  is_asleep_.store(false);
  wake_up_.notify_one();
}

void MessageDriver::run_thread() {
  const auto is_unneeded = [&] {
    return pending_.load() == 0 || waiting_callers_.load() > 0 || is_closing_;
  };
  while (!is_closing_) {
    {
      std::unique_lock lock(sleep_mutex_);
      while (!is_requested_.load() && !is_closing_) {
        is_asleep_.store(true);
        if (!is_requested_.load()) wake_up_.wait(lock);
      }
      is_asleep_.store(false);
      is_requested_.store(false);
      wake_up_.wait_for(lock, kTakeOverDelay, [&] { return is_closing_.load(); });
    }
    drive(is_unneeded, Clock::time_point::max());
  }
}

void MessageDriver::close() {
  {
    const std::lock_guard lock(sleep_mutex_);
    is_closing_.store(true);
  }
  wake_up_.notify_one();
  peers_->wake_message_driver(peers_->rank());
  if (thread_.get_id() == std::this_thread::get_id()) thread_.detach();
  if (thread_.joinable()) thread_.join();
  update([&] { messages_.advance(); });
}

}  // namespace anynpu::cpu
