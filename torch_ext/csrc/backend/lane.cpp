#include "backend/lane.h"

#include <list>

#include "backend/queued_work.h"

namespace anynpu::torch_ext {
namespace {

struct OpenLanes {
  Origin origin;
  std::mutex mutex;
  std::list<std::weak_ptr<Lane>> lanes;
};

OpenLanes& open_lanes() {
  static auto* lanes = new OpenLanes;
  if (lanes->origin.is_forked()) lanes = new OpenLanes;
  return *lanes;
}

}  // namespace

Label Envelope::label() const {
  if (is_send) return {c10d::OpType::SEND, "anynpu:send"};
  if (peer == ANYNPU_ANY_SOURCE) return {c10d::OpType::RECVANYSOURCE, "anynpu:recvAnySource"};
  return {c10d::OpType::RECV, "anynpu:recv"};
}

Lane::Lane(std::shared_ptr<Group> group, c10::Device device)
    : device_(device), rank_(group->rank()), group_(std::move(group)) {}

Lane::~Lane() {
  // This thread may hold the GIL, which a worker may want.
  collectives_->stop(/*join=*/false);
  arrivals_->stop(/*join=*/false);
  future_waits_->stop(/*join=*/false);
}

template <typename Body>
void Lane::run_blocking(const Body& body) {
  const WorkQueue::Turn turn(*collectives_);
  before_blocking_call();
  body();
  after_blocking_call();
}

c10::intrusive_ptr<Lane::CollectiveWork> Lane::make_work(Label label, Request&& request) {
  return c10::make_intrusive<CollectiveWork>(*this, label, std::move(request));
}

WorkPtr Lane::submit(Label label, Request&& request, bool is_async) {
  return guarded([&]() -> WorkPtr {
    if (!is_async && !at::hasCallbacks() && !c10d::allow_inflight_collective_as_graph_input()) {
      run_blocking([&] { run_request(request, group(), device_); });
      return {};
    }
    if (is_closed_) fail_closed();
    auto work = make_work(label, std::move(request));
    work->start();
    if (!is_async) work->wait(kNoTimeout);
    return work;
  });
}

void Lane::run(const Op& op, Milliseconds timeout) {
  guarded([&] { run_blocking([&] { group().run(op, context_for_call(device_, timeout)); }); });
}

bool Lane::offer(uint64_t key, Milliseconds timeout) {
  return guarded([&] {
    const WorkQueue::Turn turn(*collectives_);
    return group().offer(key, context_for_call(device_, timeout));
  });
}

WorkPtr Lane::submit(const Envelope& envelope) {
  return guarded([&]() -> WorkPtr {
    auto work = c10::make_intrusive<MessageWork>(*this, envelope);
    work->start();
    return work;
  });
}

void Lane::abort(const std::string& reason) {
  if (const auto group = find_group()) group->abort(reason);
}

std::optional<Error> Lane::failure() {
  try {
    shared_group()->check_health();
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  }
}

std::vector<anynpu_peer_state> Lane::peer_states() {
  const auto group = find_group();
  return group ? group->peer_states() : std::vector<anynpu_peer_state>();
}

void Lane::settle() {
  if (origin_.is_forked()) return;
  bool is_drained = false;
  try {
    is_drained = !collectives_->is_reentered() && drain();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a failure or Ctrl-C ends the lingering
  }
  if (!is_drained) abort("the process group was destroyed with unfinished work");
  is_settled_ = true;
  for (const auto& queue : {collectives_, future_waits_, arrivals_}) queue->stop(/*join=*/true);
}

void Lane::close() {
  if (origin_.is_forked() || is_closed_) return;
  settle();
  is_closed_ = true;
  std::shared_ptr<Group> group;
  // A signal handler leaves the aborted group to the call that it interrupted.
  if (!collectives_->is_reentered()) {
    guarded([&] {
      const WorkQueue::Turn turn(*collectives_);
      const std::lock_guard lock(group_mutex_);
      group = std::move(group_);
    });
  }
  group.reset();  // fails the receives that nobody has answered
  guarded([&] {
    const WorkQueue::Turn after_them(*arrivals_);
    after_leaving();
  });
  rethrow_interrupt();
}

void Lane::settle_all() {
  std::unique_lock lock(open_lanes().mutex);
  const auto lanes = open_lanes().lanes;
  lock.unlock();
  for (const auto& entry : lanes) {
    if (const auto lane = entry.lock()) lane->settle();
  }
  rethrow_interrupt();
}

std::shared_ptr<Group> Lane::find_group() {
  if (origin_.is_forked()) return nullptr;
  const std::lock_guard lock(group_mutex_);
  return group_;
}

std::shared_ptr<Group> Lane::shared_group() {
  auto group = find_group();
  if (!group) fail_closed();
  return group;
}

Group& Lane::group() const {
  if (!group_) fail_closed();
  return *group_;
}

bool Lane::drain() {
  const auto deadline = Clock::now() + kLinger;
  if (!collectives_->wait_until_idle(deadline)) return false;
  const auto all_sent = [this] { return unfinished_sends_ == 0; };
  while (!all_sent() && Clock::now() < deadline && !interrupted()) {
    shared_group()->progress(all_sent, kPollInterval);
  }
  return all_sent();
}

void Lane::raise_for(const Error& error) {
  // Peers would otherwise go on waiting, or pair the abandoned call with the next one.
  if (error.status() == ANYNPU_INTERRUPTED) abort(error.what());
  raise_to_user(error);
}

std::shared_ptr<Lane> open_lane(std::shared_ptr<Group> group, c10::Device device) {
  auto made = device.is_cpu() || configured_plugin().has(ANYNPU_HOST_MEMORY)
                  ? std::make_unique<Lane>(std::move(group), device)
                  : make_stream_lane(std::move(group), device);
  std::shared_ptr<Lane> lane(made.release(), [origin = Origin()](Lane* unused) {
    if (!origin.is_forked()) delete unused;
  });
  OpenLanes& open = open_lanes();
  const std::lock_guard lock(open.mutex);
  open.lanes.remove_if([](const auto& entry) { return entry.expired(); });
  open.lanes.push_back(lane);
  return lane;
}

void fail_closed() { fail(ANYNPU_ABORTED, "the process group has been destroyed"); }

void fail_unfinished(const char* title, Milliseconds waited) {
  fail(ANYNPU_TIMEOUT, "{} timed out: it is still unfinished after a wait of {}", title, waited);
}

void raise_to_user(const Error& error) {
  rethrow_interrupt();
  std::rethrow_exception(translated(std::make_exception_ptr(error)));
}

std::exception_ptr translated(const std::exception_ptr& failure) {
  try {
    try {
      std::rethrow_exception(failure);
    } catch (const Error& error) {
      if (error.status() != ANYNPU_TIMEOUT) raise(error);
      raise(
          Error(ANYNPU_TIMEOUT,
                std::format(
                    "{}\nA group's timeout is set by init_process_group, new_group or set_timeout.",
                    error.what())));
    }
  } catch (...) {
    return std::current_exception();
  }
}

}  // namespace anynpu::torch_ext
