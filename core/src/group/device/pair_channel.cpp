#include "group/device/pair_channel.h"

#include <condition_variable>
#include <deque>
#include <future>
#include <map>

#include "group/comm_setup.h"
#include "group/device/message_tags.h"

namespace anynpu::group {
namespace {

// How long the leader holds a receive for a send's acceptance, so that an exchange uses both
// directions of the link at once. Only the speed depends on it.
constexpr std::chrono::microseconds kPairingTime{500};
constexpr size_t kLargestSetupRecord = 64 << 10;

// Posts a message of bytes on the host, and waits for it.
void pass_bytes(Engine& host, bool is_send, int peer, int tag, std::span<char> bytes,
                Milliseconds timeout) {
  const auto promise = std::make_shared<std::promise<void>>();
  std::future<void> result = promise->get_future();
  host.post({is_send ? 1 : 0, peer, tag, ANYNPU_UINT8, {bytes.data(), bytes.size()}},
            {.plugin = &host_plugin(), .timeout = timeout},
            [promise](int /*peer*/, const std::exception_ptr& error) {
              error ? promise->set_exception(error) : promise->set_value();
            });
  const auto has_ended = [&] {
    return result.wait_for(Milliseconds(0)) == std::future_status::ready;
  };
  while (!has_ended()) host.progress(has_ended, kPollInterval);
  result.get();
}

// A store between two ranks that needs no third: the job's own may be gone with its rank.
class PairStore final : public Store {
 public:
  PairStore(Engine& host, int peer, Milliseconds timeout)
      : host_(host), peer_(peer), timeout_(timeout) {}

  void set(const std::string& key, std::string_view value) override {
    values_[key] = value;
    std::string record = std::format("{} {} {}{}", key.size(), value.size(), key, value);
    pass_bytes(host_, true, peer_, kSetupTag, record, timeout_);
  }
  std::string get(const std::string& key, Milliseconds timeout) override {
    while (!values_.contains(key)) {
      std::string record(kLargestSetupRecord, '\0');
      pass_bytes(host_, false, peer_, kSetupTag, record, timeout);
      char* next = record.data();
      const size_t key_size = std::strtoul(next, &next, 10);
      const size_t value_size = std::strtoul(next, &next, 10);
      values_[{next + 1, key_size}] = {next + 1 + key_size, value_size};
    }
    return values_[key];
  }

 private:
  Engine& host_;
  int peer_;
  Milliseconds timeout_;
  std::map<std::string, std::string> values_;
};

// On the leader: the numbers of the sends whose receives are ready. Apart from the channel's state,
// which owns the host engine and so must not be owned by its callbacks.
struct Accepted {
  std::mutex mutex;
  std::condition_variable grew;
  std::deque<uint64_t> numbers;
};

}  // namespace

class PairChannel::State {
 public:
  State(const Plugin& plugin, int device, std::shared_ptr<GroupHealth> health, int peer,
        bool is_one_process)
      : plugin(plugin),
        device(device),
        health(std::move(health)),
        peer(peer),
        is_one_process_(is_one_process) {}

  [[nodiscard]] bool leads() const { return health->host().rank() < peer; }

  // Runs on the worker, once for each message that is added or accepted.
  void transfer_next(Milliseconds timeout, const std::exception_ptr& host_error) noexcept {
    std::vector<PairMessage> batch;
    try {
      if (host_error) std::rethrow_exception(host_error);
      health->check();
      const Order order = leads() ? choose_order(timeout) : hear_order(timeout);
      take(sends, leads() ? order.leader_sends : order.follower_sends, batch);
      take(receives, leads() ? order.follower_sends : order.leader_sends, batch);
      if (batch.empty()) return;
      transfer(batch);
      for (const PairMessage& message : batch) message.done(nullptr);
    } catch (...) {
      const Error failure = health->fail(to_error(std::current_exception()));
      wait_until_buffers_are_free();
      take_all(batch);
      for (const PairMessage& message : batch) message.done(std::make_exception_ptr(failure));
    }
  }

  const Plugin& plugin;
  const int device;
  const std::shared_ptr<GroupHealth> health;
  const int peer;

  std::mutex mutex;
  std::map<uint64_t, PairMessage> sends;  // by number
  std::map<uint64_t, PairMessage> receives;
  const std::shared_ptr<Accepted> accepted = std::make_shared<Accepted>();

 private:
  void pass(bool is_send, Order& order, Milliseconds timeout) const {
    pass_bytes(health->host(), is_send, peer, kOrderTag,
               {reinterpret_cast<char*>(&order), sizeof(order)}, timeout);
  }

  Order choose_order(Milliseconds timeout) {
    std::unique_lock own(mutex);
    Order order{.follower_sends = receives.empty() ? 0 : receives.begin()->first};
    const bool may_pair = !receives.empty() && !sends.empty();
    own.unlock();
    {
      std::unique_lock lock(accepted->mutex);
      std::deque<uint64_t>& numbers = accepted->numbers;
      if (may_pair) accepted->grew.wait_for(lock, kPairingTime, [&] { return !numbers.empty(); });
      if (!numbers.empty()) {
        order.leader_sends = numbers.front();
        numbers.pop_front();
      }
    }
    if (order.leader_sends != 0 || order.follower_sends != 0) pass(true, order, timeout);
    return order;
  }

  Order hear_order(Milliseconds timeout) {
    Order order;
    if (const std::lock_guard lock(mutex); sends.empty() && receives.empty()) return order;
    pass(false, order, timeout);
    return order;
  }

  void take(std::map<uint64_t, PairMessage>& from, uint64_t number,
            std::vector<PairMessage>& batch) {
    const std::lock_guard lock(mutex);
    if (number != 0) batch.push_back(std::move(from.extract(number).mapped()));
  }

  void take_all(std::vector<PairMessage>& batch) {
    const std::lock_guard lock(mutex);
    for (auto* messages : {&sends, &receives}) {
      for (auto& [number, message] : std::exchange(*messages, {}))
        batch.push_back(std::move(message));
    }
  }

  // An SDK may demand that the ranks of one process are made in one call.
  anynpu_comm* create_both(Store& store, Milliseconds timeout) const {
    if (!leads()) {
      store.set("device", std::to_string(device));
      return reinterpret_cast<anynpu_comm*>(std::stoull(store.get("handle", timeout)));
    }
    const std::array devices{device, std::stoi(store.get("device", timeout))};
    std::array<anynpu_comm*, 2> handles{};
    plugin.check(plugin.comm.create_all(2, devices.data(), timeout.count(), handles.data()));
    store.set("handle", std::to_string(reinterpret_cast<uintptr_t>(handles[1])));
    return handles[0];
  }

  void connect(Milliseconds timeout) {
    Engine& host = health->host();
    const std::vector<int>& labels = host.place().labels;
    const auto [lower, higher] = std::minmax({host.rank(), peer});
    const Place pair{.rank = leads() ? 0 : 1, .labels = {labels[lower], labels[higher]}};
    PairStore store(host, peer, timeout);
    stream_.emplace(plugin, device, true);
    anynpu_comm* handle = is_one_process_ ? create_both(store, timeout)
                                          : CommSetup{plugin, pair, store, "", timeout}.create();
    communicator_ = Communicator::adopt(plugin, device, handle, health, {peer});
  }

  void transfer(std::span<const PairMessage> batch) {
    if (!communicator_) connect(batch[0].timeout);
    std::vector<Message> messages;
    for (const PairMessage& message : batch) {
      messages.emplace_back(message.message).peer = leads() ? 1 : 0;
    }
    Context context = stream_->context();
    context.timeout = batch[0].timeout;
    communicator_->transfer({.name = "a message"}, messages, context);
    synchronize(context);
  }

  void wait_until_buffers_are_free() const noexcept {
    try {
      if (communicator_) drain(stream_->context());
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the failure is already known
    }
  }

  bool is_one_process_;
  std::optional<Stream> stream_;
  std::shared_ptr<Communicator> communicator_;
};

PairChannel::PairChannel(const Plugin& plugin, int device, std::shared_ptr<GroupHealth> health,
                         int peer, bool is_one_process)
    : state_(std::make_shared<State>(plugin, device, std::move(health), peer, is_one_process)),
      worker_("anynpu-pair", plugin, device) {}

void PairChannel::add(PairMessage message) {
  const bool is_send = message.message.is_send != 0;
  const uint64_t number = message.number;
  const Context on_host{.plugin = &host_plugin(), .timeout = message.timeout};
  {
    const std::lock_guard lock(state_->mutex);
    (is_send ? state_->sends : state_->receives).emplace(number, std::move(message));
  }
  const auto wake = [inbox = worker_.inbox(), state = std::weak_ptr(state_),
                     timeout = on_host.timeout](const std::exception_ptr& error) {
    inbox->post([=] {
      if (const auto alive = state.lock()) alive->transfer_next(timeout, error);
    });
  };
  // The leader hears from the follower that a receive is ready. Its own need no word.
  if (state_->leads() != is_send) return wake(nullptr);
  const Message acceptance{is_send ? 0 : 1, state_->peer, acceptance_tag(number), ANYNPU_UINT8};
  state_->health->host().post(
      acceptance, on_host,
      [=, accepted = state_->accepted](int /*peer*/, const std::exception_ptr& error) {
        if (is_send && !error) {
          const std::lock_guard lock(accepted->mutex);
          accepted->numbers.push_back(number);
          accepted->grew.notify_one();
        }
        wake(error);
      });
}

}  // namespace anynpu::group
