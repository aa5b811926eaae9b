#include "backend/group_executor.h"

#include <list>

#include "backend/collective_work.h"
#include "backend/message_work.h"

namespace anynpu::torch_ext {
namespace {

struct OpenExecutors {
  Origin origin;
  std::mutex mutex;
  std::list<std::weak_ptr<GroupExecutor>> executors;
};

OpenExecutors& open_executors() {
  static auto* executors = new OpenExecutors;
  if (executors->origin.is_forked()) executors = new OpenExecutors;
  return *executors;
}

}  // namespace

WorkName MessageRequest::work_name() const {
  if (is_send) return {c10d::OpType::SEND, "anynpu:send"};
  if (peer == ANYNPU_ANY_SOURCE) return {c10d::OpType::RECVANYSOURCE, "anynpu:recvAnySource"};
  return {c10d::OpType::RECV, "anynpu:recv"};
}

GroupExecutor::GroupExecutor(std::shared_ptr<Group> group, c10::Device device)
    : device_(device), rank_(group->rank()), group_(std::move(group)) {}

GroupExecutor::~GroupExecutor() {
  // This thread may hold the GIL, which a worker may want.
  collectives_->stop(/*join=*/false);
  completions_->stop(/*join=*/false);
  future_waits_->stop(/*join=*/false);
}

template <typename Body>
void GroupExecutor::run_blocking(const Body& body) {
  const WorkQueue::ExclusiveAccess access(*collectives_);
  before_blocking_call();
  body();
  after_blocking_call();
}

c10::intrusive_ptr<GroupExecutor::CollectiveWork> GroupExecutor::make_work(
    WorkName work_name, CollectiveRequest&& request) {
  return c10::make_intrusive<CollectiveWork>(*this, work_name, std::move(request));
}

WorkPtr GroupExecutor::submit(WorkName work_name, CollectiveRequest&& request, bool is_async) {
  return as_user_call([&]() -> WorkPtr {
    if (!is_async && !at::hasCallbacks() && !c10d::allow_inflight_collective_as_graph_input()) {
      run_blocking([&] { run_request(request, group(), device_); });
      return {};
    }
    if (is_closed_) fail_closed();
    auto work = make_work(work_name, std::move(request));
    work->start();
    if (!is_async) work->wait(kNoTimeout);
    return work;
  });
}

void GroupExecutor::run(const Op& op, Milliseconds timeout) {
  as_user_call([&] { run_blocking([&] { group().run(op, context_for_call(device_, timeout)); }); });
}

bool GroupExecutor::offer(uint64_t key, Milliseconds timeout) {
  return as_user_call([&] {
    const WorkQueue::ExclusiveAccess access(*collectives_);
    return group().offer(key, context_for_call(device_, timeout));
  });
}

WorkPtr GroupExecutor::submit(const MessageRequest& request) {
  return as_user_call([&]() -> WorkPtr {
    auto work = c10::make_intrusive<MessageWork>(*this, request);
    work->start();
    return work;
  });
}

void GroupExecutor::abort(const std::string& reason) {
  if (const auto group = find_group()) group->abort(reason);
}

std::optional<Error> GroupExecutor::failure() {
  try {
    shared_group()->check_health();
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  }
}

std::vector<anynpu_peer_state> GroupExecutor::peer_states() {
  const auto group = find_group();
  return group ? group->peer_states() : std::vector<anynpu_peer_state>();
}

void GroupExecutor::drain_and_stop() {
  if (origin_.is_forked()) return;
  bool is_drained = false;
  try {
    is_drained = !collectives_->is_reentered() && drain();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a failure or Ctrl-C ends the wait
  }
  if (!is_drained) abort("the process group was destroyed with unfinished work");
  is_stopped_ = true;
  for (const auto& queue : {collectives_, future_waits_, completions_}) queue->stop(/*join=*/true);
}

void GroupExecutor::close() {
  if (origin_.is_forked() || is_closed_) return;
  drain_and_stop();
  is_closed_ = true;
  std::shared_ptr<Group> group;
  // A signal handler leaves the aborted group to the call that it interrupted.
  if (!collectives_->is_reentered()) {
    as_user_call([&] {
      const WorkQueue::ExclusiveAccess access(*collectives_);
      const std::lock_guard lock(group_mutex_);
      group = std::move(group_);
    });
  }
  group.reset();  // fails the receives that nobody has answered
  as_user_call([&] {
    const WorkQueue::ExclusiveAccess after_completions(*completions_);
    after_leaving();
  });
  rethrow_interrupt();
}

void GroupExecutor::drain_and_stop_all() {
  std::unique_lock lock(open_executors().mutex);
  const auto executors = open_executors().executors;
  lock.unlock();
  for (const auto& entry : executors) {
    if (const auto executor = entry.lock()) executor->drain_and_stop();
  }
  rethrow_interrupt();
}

std::shared_ptr<Group> GroupExecutor::find_group() {
  if (origin_.is_forked()) return nullptr;
  const std::lock_guard lock(group_mutex_);
  return group_;
}

std::shared_ptr<Group> GroupExecutor::shared_group() {
  auto group = find_group();
  if (!group) fail_closed();
  return group;
}

Group& GroupExecutor::group() const {
  if (!group_) fail_closed();
  return *group_;
}

bool GroupExecutor::drain() {
  const auto deadline = Clock::now() + kDrainTimeout;
  if (!collectives_->wait_until_idle(deadline)) return false;
  const auto all_sent = [this] { return unfinished_sends_ == 0; };
  while (!all_sent() && Clock::now() < deadline && !interrupted()) {
    shared_group()->progress(all_sent, kPollInterval);
  }
  return all_sent();
}

void GroupExecutor::raise_for(const Error& error) {
  // Peers would otherwise go on waiting, or pair the abandoned call with the next one.
  if (error.status() == ANYNPU_INTERRUPTED) abort(error.what());
  raise_to_user(error);
}

std::shared_ptr<GroupExecutor> open_executor(std::shared_ptr<Group> group, c10::Device device) {
  auto made = device.is_cpu() || configured_plugin().has(ANYNPU_HOST_MEMORY)
                  ? std::make_unique<GroupExecutor>(std::move(group), device)
                  : make_stream_executor(std::move(group), device);
  std::shared_ptr<GroupExecutor> executor(made.release(),
                                          [origin = Origin()](GroupExecutor* unused) {
                                            if (!origin.is_forked()) delete unused;
                                          });
  OpenExecutors& open = open_executors();
  const std::lock_guard lock(open.mutex);
  open.executors.remove_if([](const auto& entry) { return entry.expired(); });
  open.executors.push_back(executor);
  return executor;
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
