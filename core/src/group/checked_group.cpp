#include "group/checked_group.h"

#include <utility>

#include "anynpu/dump.h"
#include "anynpu/ops.h"
#include "anynpu/workspace.h"
#include "group/checks.h"
#include "tracker/work_tracker.h"

namespace anynpu::group {
namespace {

Counter& counter_for(const Message& message) {
  static Counter& sends = counter("send");
  static Counter& receives = counter("recv");
  return message.is_send != 0 ? sends : receives;
}

void lose_outputs(const Collective& c, const Place& place, const Context& context,
                  const Error& cause) {
  if (c.kind == ANYNPU_BROADCAST && c.root == place.rank) return;
  for (const Span& part : recv_parts(c, place)) {
    WorkTracker::of(context).lose(part.data, part.count * size_of(c.dtype), cause);
  }
}

void lose_outputs(const Op& op, const Place& /*place*/, const Context& context,
                  const Error& cause) {
  for (const Tensor& output : outputs_of(op)) {
    WorkTracker::of(context).lose(output.data, extent_bytes(output), cause);
  }
}

}  // namespace

CheckedGroup::CheckedGroup(const Plugin& plugin, int device, Milliseconds timeout, uint64_t id,
                           std::vector<int> islands, std::shared_ptr<Engine> engine)
    : plugin_(plugin),
      device_(device),
      timeout_(timeout),
      id_(id),
      islands_(std::move(islands)),
      log_(std::make_shared<Log>(engine->place())),
      engine_(std::move(engine)) {}

std::exception_ptr CheckedGroup::Log::explain(const std::exception_ptr& error) const {
  const Error cause = to_error(error);
  if (cause.status() != ANYNPU_TIMEOUT) return error;
  return std::make_exception_ptr(
      Error(ANYNPU_TIMEOUT, std::format("{}\n{}", cause.what(), history.text(place))));
}

Context CheckedGroup::checked_context(const Context& context) const {
  if (context.plugin != &plugin_ ||
      (context.device != device_ && !plugin_.has(ANYNPU_HOST_MEMORY))) {
    fail(ANYNPU_INVALID_ARGUMENT, "the data is on {} device {}, but the group is on {} device {}",
         context.plugin != nullptr ? context.plugin->name : "no", context.device, plugin_.name,
         device_);
  }
  throw_if_broken();
  Context filled = context;
  filled.timeout =
      std::min(context.timeout > Milliseconds(0) ? context.timeout : timeout_, kLongestTimeout);
  // A dump records the route, and reads the results at once anyway.
  filled.may_defer = context.may_defer && !is_dumping();
  return filled;
}

void CheckedGroup::throw_if_broken() const {
  if (broken_.load(std::memory_order_acquire)) throw to_error(failure_);
}

void CheckedGroup::break_group(const std::exception_ptr& error,
                               const std::string& reason) noexcept {
  {
    const std::lock_guard lock(failure_mutex_);
    if (failure_) return;
    failure_ = log_->explain(error);
    try {
      engine_->throw_if_broken();
    } catch (const Error&) {
      failure_ = log_->explain(std::current_exception());  // it came first
    }
    broken_.store(true, std::memory_order_release);
  }
  engine_->abort(reason);
}

void CheckedGroup::break_and_rethrow() {
  break_group(std::current_exception(), to_error(std::current_exception()).what());
  engine_->note_raised();
  throw to_error(failure_);
}

template <typename Body>
auto CheckedGroup::breaking_on_failure(const Context& context, const Body& body) {
  try {
    const DeviceGuard guard(context);
    return body();
  } catch (...) {
    // The peers may be anywhere in the call. Alone, a failure such as no memory can be survived.
    if (size() == 1) throw;
    break_and_rethrow();
  }
}

Route CheckedGroup::run_with_copied_inputs(const Collective& collective, const Context& context) {
  Workspace workspace(context);
  CollectiveCopy copied(collective, engine_->place());
  const anynpu_dtype dtype = collective.dtype;
  copied.send = back_to_back(copied.send, dtype,
                             workspace.allocate(total_count(copied.send) * size_of(dtype)));
  copy_parts(copied.send, send_parts(collective, engine_->place()), dtype, context);
  return engine_->run(copied.collective(), context);
}

template <typename Call, typename Body>
Route CheckedGroup::run_checked(const Call& call, const Signature& signature,
                                const Context& context, const Body& body) {
  log_->history.add(signature);
  const Route route = breaking_on_failure(context, [&] {
    Recording recording(
        call, context,
        {.group = id_, .sequence = sequence_++, .rank = rank(), .labels = log_->place.labels});
    try {
      const Route taken = body();
      recording.finish(taken);
      return taken;
    } catch (const Error& error) {
      // Whether the failure is found before or after the launch, the result can't be read.
      if (size() > 1 && !plugin_.has(ANYNPU_HOST_MEMORY))
        lose_outputs(call, log_->place, context, error);
      throw;
    }
  });
  counter(call.kind).add(route);
  return route;
}

Route CheckedGroup::run(const Collective& collective, const Context& given) {
  const Place& place = engine_->place();
  check_collective(collective, place);
  const Context context = checked_context(given);
  return run_checked(collective, signature_of(collective, place), context, [&] {
    return overlaps_itself(collective, place) ? run_with_copied_inputs(collective, context)
                                              : engine_->run(collective, context);
  });
}

Route CheckedGroup::run(const Op& op, const Context& given) {
  if (!communicates(op.kind)) return anynpu::run(op, given);
  check_op(op, size());
  const Context context = checked_context(given);
  return run_checked(op, signature_of(op), context, [&] { return engine_->run(op, context); });
}

bool CheckedGroup::offer(uint64_t key, const Context& given) {
  const Context context = checked_context(given);
  return breaking_on_failure(context, [&] { return engine_->offer(key, context); });
}

void CheckedGroup::post(const Message& message, const Context& given, MessageDone done) {
  check_message(message, engine_->place());
  const Context context = checked_context(given);
  log_->history.add(signature_of(message));
  auto explained = [log = log_, done = std::move(done)](int peer, const std::exception_ptr& error) {
    done(peer, error ? log->explain(error) : nullptr);
  };
  counter_for(message).add(breaking_on_failure(
      context, [&] { return engine_->post(message, context, std::move(explained)); }));
}

void CheckedGroup::progress(const std::function<bool()>& finished, Milliseconds at_most) {
  engine_->progress(finished, at_most);
}

void CheckedGroup::abort(const std::string& reason) noexcept {
  break_group(std::make_exception_ptr(Error(ANYNPU_ABORTED, "the group was aborted: " + reason)),
              reason);
}

void CheckedGroup::time_out(const Message& message, Milliseconds waited) noexcept {
  const Error error = message_timeout(message, waited.count(), engine_->place());
  break_group(std::make_exception_ptr(error), error.what());
}

void CheckedGroup::check_health() {
  throw_if_broken();
  try {
    engine_->check_health();
  } catch (...) {
    break_and_rethrow();
  }
}

}  // namespace anynpu::group
