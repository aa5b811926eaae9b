#include "group/device/device_engine.h"

#include <bit>
#include <boost/container_hash/hash.hpp>

namespace anynpu::group {
namespace {

// Behind a gate the allocator can't wait for the device to empty its cache. So the first call of a
// kind, which has no cached workspace, goes there only with this much beside its own data.
constexpr size_t kRoomToDefer = size_t{1} << 30;

// A call that owns its description.
struct OwnedCollective {
  OwnedCollective(const Collective& original, const Place& place) : parts(original, place) {
    if (original.detail != nullptr) detail = original.detail;
  }
  [[nodiscard]] Collective call() const {
    Collective collective = parts.collective();
    collective.detail = detail ? detail->c_str() : nullptr;
    return collective;
  }

  CollectiveCopy parts;
  std::optional<std::string> detail;
};

struct OwnedOp {
  OwnedOp(const Op& original, const Place& /*place*/)
      : head(original),
        inputs(original.inputs, original.inputs + original.input_count),
        outputs(original.outputs, original.outputs + original.output_count) {}
  [[nodiscard]] Op call() const {
    Op op = head;
    op.inputs = inputs.data();
    op.outputs = outputs.data();
    return op;
  }

  Op head;
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
};

template <typename Call>
using OwnedCall = std::conditional_t<std::is_same_v<Call, Op>, OwnedOp, OwnedCollective>;

size_t call_bytes(const Signature& signature) {
  const auto& call = signature.common;
  const int64_t count =
      signature.sent + signature.received + (call.sizes[0] * std::max<int64_t>(call.sizes[1], 1));
  return count * size_of(call.dtype);
}

// An SDK chooses its algorithm by these, and sets up each one's links at its first use.
size_t kind_of(const Signature& signature) {
  const auto& call = signature.common;
  return boost::hash_value(std::tuple(static_cast<int>(call.family), call.kind, int{call.dtype},
                                      int{call.reduce}, call.root, call.splits != 0,
                                      std::bit_width(call_bytes(signature))));
}

}  // namespace

DeviceEngine::DeviceEngine(const Plugin& plugin, int device, anynpu_comm* comm,
                           const std::shared_ptr<Engine>& host, bool is_one_process)
    : Engine(host->place()),
      plugin_(plugin),
      device_(device),
      launcher_(std::make_shared<CallLauncher>(plugin, device, comm, host)),
      health_(*launcher_->health()),
      staged_(host),
      messages_(plugin, device, launcher_->health(), is_one_process),
      launch_thread_(plugin, device, launcher_->health(), launcher_->communicator()) {
  const DeviceGuard guard(plugin, device);
  WorkTracker::of(plugin, device).start_afresh();
}

DeviceEngine::~DeviceEngine() {
  try {
    const QueueMark all = mark();
    for (const Backoff backoff; !has_reached(all) || has_buffered_sends();) backoff.pause();
  } catch (const Error& error) {
    launcher_->communicator().abort(health_.fail(error));
  }
}

// The caller launches, unless that may have to wait for other ranks: to hear whether they all have
// the fused op, or inside an SDK that sets up links, where no deadline could end the wait.
template <typename Call>
Route DeviceEngine::dispatch(const Call& call, const Signature& signature, bool asks_peers,
                             const Context& context) {
  health_.check();
  if (size() == 1 || plugin_.has(ANYNPU_HOST_MEMORY)) return launcher_->launch_call(call, context);
  const bool is_first = launched_kinds_.insert(kind_of(signature)).second;
  const bool would_wait = asks_peers || launch_thread_.is_busy();
  if (!would_wait && !is_first) return launcher_->launch_call(call, context);

  const auto launch = [launcher = launcher_, owned = OwnedCall<Call>(call, place())](
                          const Context& own) { return launcher->launch_call(owned.call(), own); };
  const auto has_room = [&] {
    return device_info(plugin_, device_).free_bytes > kRoomToDefer + (4 * call_bytes(signature));
  };
  if (!would_wait || !context.may_defer || !launch_thread_.has_gate() ||
      (is_first && !has_room())) {
    return launch_thread_.run(launch, context);
  }
  const Route likely = launcher_->is_supported(call, context) ? Route::kNative : Route::kComposed;
  launch_thread_.defer(
      name_of(call.kind),
      [launch, likely, &calls = counter(call.kind)](const Context& own) {
        const Route taken = launch(own);
        calls.correct(likely, taken);
        return taken;
      },
      context, [&](WorkTracker::Launch& memory) { declare_memory(call, place(), memory); });
  return likely;
}

Route DeviceEngine::run(const Collective& collective, const Context& context) {
  return dispatch(collective, signature_of(collective, place()), false, context);
}

Route DeviceEngine::run(const Op& op, const Context& context) {
  return dispatch(op, signature_of(op), launcher_->is_supported(op, context), context);
}

bool DeviceEngine::offer(uint64_t key, const Context& context) {
  for (const Backoff backoff; launch_thread_.is_busy(); backoff.pause()) {
    health_.check();
    if (backoff.elapsed() > kPollInterval) check_interrupt(context);
  }
  return launcher_->offer(key, context);
}

QueueMark DeviceEngine::mark() const {
  WorkTracker& tracker = WorkTracker::of(plugin_, device_);
  const Communicator& communicator = launcher_->communicator();
  return {tracker.count_of(*communicator.launched()), tracker.count_of(*communicator.gated())};
}

bool DeviceEngine::has_reached(QueueMark mark) {
  const DeviceGuard guard(plugin_, device_);
  const Communicator& communicator = launcher_->communicator();
  const Dependencies works{
      {{communicator.launched(), mark.launched}, {communicator.gated(), mark.gated}}};
  const auto was_dropped = WorkTracker::of(plugin_, device_).was_dropped(works);
  health_.check();
  return was_dropped == false;
}

bool DeviceEngine::moves_messages() const {
  return plugin_.comm.transfer != nullptr && !plugin_.has(ANYNPU_HOST_MEMORY);
}

Route DeviceEngine::post(const Message& message, const Context& context, MessageDone done) {
  if (!moves_messages()) return staged_.post(message, context, std::move(done));
  return messages_.post(message, context, std::move(done));
}

void DeviceEngine::progress(const std::function<bool()>& finished, Milliseconds at_most) {
  moves_messages() ? messages_.progress(finished, at_most) : staged_.progress(finished, at_most);
}

void DeviceEngine::check_health() {
  health_.check();
  try {
    health_.host().check_health();
    launcher_->communicator().check_health();
  } catch (const Error& error) {
    throw health_.fail(error);
  }
}

}  // namespace anynpu::group
