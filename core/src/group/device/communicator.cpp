#include "group/device/communicator.h"

#include "anynpu/workspace.h"
#include "group/device/worker_thread.h"
#include "warn.h"

namespace anynpu::group {
namespace {

// Enough for the ranks to compare their calls, and to hear that one was killed.
constexpr Milliseconds kTimeToFindCause{400};

}  // namespace

Communicator::Communicator(const Plugin& plugin, int device, anynpu_comm* handle,
                           std::shared_ptr<GroupHealth> health)
    : plugin_(plugin),
      device_(device),
      handle_(handle),
      health_(std::move(health)),
      tracker_(WorkTracker::of(plugin, device)) {}

std::shared_ptr<Communicator> Communicator::adopt(const Plugin& plugin, int device,
                                                  anynpu_comm* handle,
                                                  const std::shared_ptr<GroupHealth>& health,
                                                  const std::vector<int>& peers) {
  auto made = std::make_shared<Communicator>(plugin, device, handle, health);
  const Timeline::Hooks hooks{
      .check_communicator = [&plugin, handle] { plugin.check(plugin.comm.async_error(handle)); },
      .check_peers = [health, peers] { health->check_present(peers); },
      .report =
          [health](const Error& problem) {
            const anynpu_status status = problem.status();
            const bool is_final = status == ANYNPU_TIMEOUT || status == ANYNPU_ABORTED;
            const Error failure =
                health->fail_from_device(problem, is_final ? Milliseconds(0) : kTimeToFindCause);
            log(ANYNPU_LOG_WARNING, std::format("a process group has failed: {}", failure.what()));
          }};
  made->launched_ = made->tracker_.open(health->timelines(), hooks);
  made->gated_ = made->tracker_.open(health->timelines(), hooks);
  health->add(made);
  return made;
}

Communicator::~Communicator() {
  warn_on_failure([&] {
    const DeviceGuard guard(plugin_, device_);
    try {
      // The group's health can no longer reach this object, so the wait looks at that.
      Dependencies all = tracker_.works_of(launched_);
      all.add(tracker_.works_of(gated_));
      for (const Backoff backoff; !tracker_.was_dropped(all) && !health_->is_broken();) {
        backoff.pause();
      }
      health_->check();
    } catch (const Error& failure) {
      abort(failure);
      warn_on_failure([&] { tracker_.wait_for_end(tracker_.works_of(launched_)); });
      warn_on_failure([&] { tracker_.wait_for_end(tracker_.works_of(gated_)); });
    }
    tracker_.close(*gated_);
    tracker_.close(*launched_);
    // An SDK may wait here for peers, or for its own streams that an abort has left blocked.
    WorkerThread("anynpu-destroy", plugin_, device_).post([&plugin = plugin_, handle = handle_] {
      warn_on_failure([&] { plugin.check(plugin.comm.destroy(handle)); });
    });
  });
}

void Communicator::launch(const WorkTracker::TrackedCall& call, const Context& context,
                          const Enqueue& enqueue) {
  health_->check();
  Workspace workspace(context);
  const auto checked = [&](WorkTracker::Launch& launch) {
    try {
      enqueue(launch, workspace.call());
    } catch (const Error& error) {
      if (health_->host().size() == 1) throw;
      const Error failure = health_->fail_from_device(error, Milliseconds(0));
      abort(failure);  // also if another thread is still on its way to doing so
      if (error.status() == ANYNPU_OUT_OF_MEMORY) throw;
      throw Error(failure);
    }
  };
  if (plugin_.has(ANYNPU_HOST_MEMORY)) {
    WorkTracker::Launch untracked(context);
    checked(untracked);
  } else {
    tracker_.queue(launched_, call, context, checked);
  }
}

void Communicator::transfer(const WorkTracker::TrackedCall& call, std::span<const Message> messages,
                            const Context& context) {
  std::vector<Message> in_bytes;
  for (const Message& message : messages) {
    if (message.buffer.count == 0) continue;
    in_bytes.push_back({.is_send = message.is_send,
                        .peer = message.peer,
                        .dtype = ANYNPU_UINT8,
                        .buffer = as_bytes(message.buffer, message.dtype)});
  }
  launch(call, context, [&](WorkTracker::Launch& memory, const anynpu_call& lent) {
    for (const auto& [is_send, peer, tag, dtype, buffer] : in_bytes) {
      is_send != 0 ? memory.reads(buffer.data, buffer.count)
                   : memory.writes(buffer.data, buffer.count);
    }
    if (in_bytes.empty()) return;
    plugin_.check(plugin_.comm.transfer(handle_, in_bytes.data(), in_bytes.size(), &lent));
  });
}

void Communicator::check_health() const {
  const DeviceGuard guard(plugin_, device_);
  plugin_.check(plugin_.comm.async_error(handle_));
}

void Communicator::abort(const Error& cause) noexcept {
  std::call_once(aborted_, [&] {
    warn_on_failure([&] {
      const DeviceGuard guard(plugin_, device_);
      tracker_.fail(*launched_, cause);
      tracker_.fail(*gated_, cause);
      plugin_.check(plugin_.comm.abort(handle_, cause.what()));
    });
  });
}

}  // namespace anynpu::group
