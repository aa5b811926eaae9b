#include "group/device/call_launcher.h"

#include <algorithm>
#include <array>

#include "anynpu/ops.h"
#include "anynpu/workspace.h"

namespace anynpu::group {

void declare_memory(const Collective& c, const Place& place, WorkTracker::Launch& launch) {
  const bool is_source = c.kind == ANYNPU_BROADCAST && c.root == place.rank;
  const size_t element = size_of(c.dtype);
  for (const Span& part : is_source ? recv_parts(c, place) : send_parts(c, place)) {
    launch.reads(part.data, part.count * element);
  }
  if (is_source) return;
  for (const Span& part : recv_parts(c, place)) launch.writes(part.data, part.count * element);
}

void declare_memory(const Op& op, const Place& /*place*/, WorkTracker::Launch& launch) {
  launch.reads(inputs_of(op));
  launch.writes(outputs_of(op));
}

CallLauncher::CallLauncher(const Plugin& plugin, int device, anynpu_comm* comm,
                           std::shared_ptr<Engine> host)
    : CollectiveRunner(host->place()),
      plugin_(plugin),
      health_(std::make_shared<GroupHealth>(host)),
      staged_(std::move(host)),
      communicator_(Communicator::adopt(plugin, device, comm, health_)),
      comparer_(plugin, device, health_, communicator_->launched()),
      supported_(kCollectiveNames.size() * kDtypes.size() * kReduceOpNames.size() * 2) {
  const DeviceGuard guard(plugin, device);
  for (size_t k = 0; k < kCollectiveNames.size(); ++k) {
    const auto kind = static_cast<anynpu_collective_kind>(k);
    for (size_t d = 0; d < kDtypes.size(); ++d) {
      const auto dtype = static_cast<anynpu_dtype>(d);
      for (size_t r = 0; r < (reduces(kind) ? kReduceOpNames.size() : 1); ++r) {
        const auto reduce = static_cast<anynpu_reduce_op>(r);
        if (reduces(kind) && !is_reducible(dtype, reduce)) continue;
        for (const bool uneven : {false, true}) {
          supported_[index_of(kind, dtype, reduce, uneven)] =
              plugin.comm.supports(comm, kind, dtype, reduce, uneven ? 1 : 0) != 0 ? 1 : 0;
        }
      }
    }
  }
}

// ---- What the plugin takes ----

size_t CallLauncher::index_of(anynpu_collective_kind kind, anynpu_dtype dtype,
                              anynpu_reduce_op reduce, bool uneven) {
  const size_t call = (((kind * kDtypes.size()) + dtype) * kReduceOpNames.size()) +
                      (reduces(kind) ? reduce : ANYNPU_SUM);
  return (2 * call) + (uneven ? 1 : 0);
}

bool CallLauncher::supports(const Collective& c, bool uneven) const {
  return supported_[index_of(c.kind, c.dtype, c.reduce, uneven)] != 0;
}

// In the pairwise kinds a rank can't see whether the others' parts are even.
bool CallLauncher::supports(const Collective& c) const {
  return supports(c, is_pairwise(c.kind) || is_uneven(common_parts(c, place())));
}

bool CallLauncher::is_supported(const Collective& c, const Context& /*context*/) const {
  return supports(c);
}

bool CallLauncher::needs_copy(const Op& op, size_t input) const {
  const Tensor& tensor = op.inputs[input];
  return !plugin_.has(ANYNPU_ANY_LAYOUT) && !is_contiguous(tensor) &&
         (input != 1 || !is_contiguous(transposed(tensor)));
}

bool CallLauncher::is_supported(const Op& op, const Context& context) const {
  std::array<Tensor, 3> inputs{};
  for (size_t i = 0; i < op.input_count; ++i) {
    const Tensor& input = op.inputs[i];
    inputs.at(i) =
        needs_copy(op, i) ? contiguous_tensor(nullptr, input.dtype, shape_of(input)) : input;
  }
  Op bound = op;
  bound.inputs = inputs.data();
  bound.comm = communicator_->handle();
  return reserve_native(bound, context);
}

// ---- Calls ----

void CallLauncher::begin_call(std::string_view name, CallComparer::Submission call,
                              const Context& context) {
  health_->check();
  call.prerequisites = WorkTracker::of(context).prerequisites_of(context, *health_->timelines());
  call_ = {.name = name, .number = comparer_.submit(std::move(call))};
  is_call_tracked_ = false;
  if (plugin_.has(ANYNPU_HOST_MEMORY)) comparer_.wait_for_confirmation(context);
}

void CallLauncher::track_call(const Context& context) {
  if (!is_call_tracked_) enqueue(context, [](WorkTracker::Launch&, const anynpu_call&) {});
}

void CallLauncher::enqueue(const Context& context, const Communicator::Enqueue& enqueue) {
  communicator_->launch(call_, context, enqueue);
  is_call_tracked_ = true;
}

Route CallLauncher::launch_call(const Collective& collective, const Context& context) {
  CallComparer::Submission call{.signature = signature_of(collective, place())};
  if (is_pairwise(collective.kind) || std::ssize(common_parts(collective, place())) == size()) {
    call.lengths = lengths_of(collective, place());
  }
  begin_call(name_of(collective.kind), std::move(call), context);
  const Route route = run(collective, context);
  track_call(context);
  return route;
}

Route CallLauncher::launch_call(const Op& op, const Context& context) {
  CallComparer::Submission call{.signature = signature_of(op)};
  call.signature.common.chunks = op.chunks;
  // A device's fused op tiles its communication by the whole shape, so that must be equal too.
  const int64_t free_extent = op.inputs[1].shape[op.kind == ANYNPU_OP_ALL_GATHER_MATMUL ? 1 : 0];
  const bool votes_native = is_supported(op, context);
  if (votes_native) call.vote = free_extent + 1;
  begin_call(name_of(op.kind), std::move(call), context);
  if (votes_native) {
    track_call(context);
    if (comparer_.is_unanimous(context)) return launch_natively(op, context);
  }
  const Route route =
      fused_.run(op, {.on_host = plugin_.has(ANYNPU_HOST_MEMORY), .chunks = op.chunks}, context);
  track_call(context);
  return route;
}

bool CallLauncher::offer(uint64_t key, const Context& context) {
  begin_call("a fused op", {.signature = signature_of_offer(key), .vote = key | 1U}, context);
  track_call(context);
  return comparer_.is_unanimous(context);
}

void CallLauncher::launch(const Collective& c, const Context& context) {
  enqueue(context, [&](WorkTracker::Launch& memory, const anynpu_call& lent) {
    declare_memory(c, place(), memory);
    plugin_.check(plugin_.comm.launch(communicator_->handle(), &c, &lent));
  });
}

Route CallLauncher::launch_natively(const Op& op, const Context& context) {
  Workspace workspace(context);
  Route route = Route::kNative;
  std::vector inputs(op.inputs, op.inputs + op.input_count);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!needs_copy(op, i)) continue;
    inputs[i] = workspace.tensor(inputs[i].dtype, shape_of(inputs[i]));
    route = std::max(route, copy(op.inputs[i], inputs[i], context));
  }
  Op bound = op;
  bound.inputs = inputs.data();
  bound.comm = communicator_->handle();
  enqueue(context, [&](WorkTracker::Launch& memory, const anynpu_call& lent) {
    declare_memory(bound, place(), memory);
    plugin_.check(plugin_.ops.launch(&bound, &lent));
  });
  return route;
}

StagedEngine& CallLauncher::staged(const Context& context) {
  track_call(context);
  comparer_.wait_for_confirmation(context);
  return staged_;
}

void CallLauncher::abort(const std::string& reason) noexcept {
  health_->fail({ANYNPU_ABORTED, reason});
}

}  // namespace anynpu::group
