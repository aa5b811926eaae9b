#include "group/device/launch_thread.h"

#include <future>

#include "warn.h"

namespace anynpu::group {
namespace {

// After a failure, for the job to let go of the caller's buffers.
constexpr Milliseconds kTimeToNoticeFailure{500};

}  // namespace

LaunchThread::JobResources::~JobResources() {
  stream.reset();
  if (gate == nullptr) return;
  warn_on_failure([&] {
    const DeviceGuard guard(plugin, device);
    plugin.check(plugin.runtime.gate_destroy(gate));
  });
}

LaunchThread::LaunchThread(const Plugin& plugin, int device, std::shared_ptr<GroupHealth> health,
                           Communicator& communicator)
    : health_(std::move(health)),
      communicator_(communicator),
      shared_(std::make_shared<JobResources>(plugin, device)),
      worker_("anynpu-launch", plugin, device) {}

std::pair<Context, std::shared_ptr<Event>> LaunchThread::hand_over(const Context& context) {
  if (!shared_->stream) shared_->stream.emplace(shared_->plugin, shared_->device, true);
  WorkTracker& tracker = WorkTracker::of(context);
  tracker.follow(*communicator_.gated(), context.stream);
  if (!is_busy()) tracker.follow(*communicator_.launched(), context.stream);
  const WorkTracker::Launch new_work(context);
  auto ready = std::make_shared<Event>(shared_->plugin, shared_->device);
  ready->record(context.stream);
  Context own = context;
  own.stream = shared_->stream->handle();
  own.interrupted = nullptr;
  return {own, std::move(ready)};
}

Route LaunchThread::run(Job job, const Context& context) {
  const auto [own, ready] = hand_over(context);
  const auto task = std::make_shared<std::packaged_task<Route()>>(
      [shared = shared_, own, ready, job = std::move(job)] {
        ready->block(own.stream);
        return job(own);
      });
  std::future<Route> result = task->get_future();
  worker_.post([task] { (*task)(); });
  try {
    while (result.wait_for(kPollInterval) != std::future_status::ready) {
      health_->check();
      check_interrupt(context);
    }
  } catch (const Error& error) {
    health_->fail(error);
    result.wait_for(kTimeToNoticeFailure);
    throw;
  }
  const Route route = result.get();
  wait_for(context, own.stream);
  return route;
}

bool LaunchThread::has_gate() {
  const Plugin& plugin = shared_->plugin;
  if (!std::exchange(has_asked_for_gate_, true) && plugin.runtime.gate_create != nullptr) {
    const anynpu_status status = plugin.runtime.gate_create(&shared_->gate);
    if (status != ANYNPU_UNSUPPORTED) plugin.check(status);
  }
  return shared_->gate != nullptr;
}

void LaunchThread::defer(std::string_view name, Job job, const Context& context,
                         const std::function<void(WorkTracker::Launch&)>& declare_memory) {
  const auto [own, ready] = hand_over(context);
  const Plugin& plugin = shared_->plugin;
  WorkTracker& tracker = WorkTracker::of(context);
  const auto timeline = communicator_.gated();
  const uint64_t count =
      tracker.queue(timeline, {.name = name, .waits_for_other_stream = true}, context,
                    [&](WorkTracker::Launch& launch) {
                      declare_memory(launch);
                      plugin.check(plugin.runtime.gate_wait(shared_->gate, context.stream));
                    });
  ++shared_->unfinished;
  worker_.post([shared = shared_, health = health_, &plugin, &tracker, timeline, count, own, ready,
                job = std::move(job)] {
    WorkTracker::holds_a_gate = true;
    try {
      health->check();
      ready->block(own.stream);
      job(own);
      const WorkTracker::Launch launch(own);
      plugin.check(plugin.runtime.gate_open(shared->gate, own.stream));
      tracker.resolve(*timeline, count, own.stream);
    } catch (...) {
      health->fail(to_error(std::current_exception()));
    }
    WorkTracker::holds_a_gate = false;
    --shared->unfinished;
  });
}

}  // namespace anynpu::group
