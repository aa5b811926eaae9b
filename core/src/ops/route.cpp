// Chooses each op's route.
#include <vector>

#include "anynpu/dump.h"
#include "anynpu/ops.h"
#include "anynpu/partial_bias.h"
#include "anynpu/staging.h"
#include "ops/known_answers.h"
#include "ops/rules.h"

namespace anynpu {
namespace {

void run_reference(const Op& op) {
  std::vector<reference::Values> inputs;
  for (const Tensor& input : inputs_of(op)) inputs.push_back(reference::read(input));
  const std::vector<reference::Expected> results = reference::outputs_for(op, inputs);
  for (size_t i = 0; i < op.output_count; ++i) reference::write(op.outputs[i], results[i].values);
}

void run_through_host(const Op& op, const Context& context) {
  if (context.plugin == &host_plugin()) {
    if (row_of(op.kind).rules->host_runs_reference) return run_reference(op);
    std::vector<std::string> tensors;
    for (const Tensor& input : inputs_of(op)) tensors.push_back(describe(input));
    fail(ANYNPU_UNSUPPORTED, "{} of {} to {} is not supported", name_of(op.kind), join(tensors),
         describe(op.outputs[0]));
  }
  if (context.plugin->has(ANYNPU_HOST_MEMORY)) {
    run_step(op, context.on_host());
    return;
  }
  std::vector<HostTensor> memory;
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  for (const Tensor& input : inputs_of(op)) {
    inputs.push_back(memory.emplace_back(download(input, context)).view);
  }
  for (const Tensor& output : outputs_of(op)) {
    outputs.push_back(memory.emplace_back(HostTensor::like(output)).view);
  }
  alias_updated_outputs(op.kind, inputs, outputs);
  Op on_host = op;
  on_host.inputs = inputs.data();
  on_host.outputs = outputs.data();
  run_step(on_host, context.on_host());
  for (size_t i = 0; i < outputs.size(); ++i) upload(outputs[i], op.outputs[i], context);
}

}  // namespace

bool is_native(const Op& op, const Context& context) {
  if (context.plugin->ops.supports == nullptr) return false;
  if (partial_bias_of(op) != nullptr && context.plugin != &host_plugin()) return false;
  const DeviceGuard guard(context);
  return context.plugin->ops.supports(&op) != 0 && !is_left_out(op, context);
}

bool reserve_native(const Op& op, const Context& context) {
  const auto reserve = context.plugin->ops.reserve;
  if (!is_native(op, context)) return false;
  const DeviceGuard guard(context);
  return reserve == nullptr || reserve(&op) != 0;
}

bool is_native_and_fast(const Op& op, const Context& context) {
  const auto is_slow = context.plugin->ops.is_slow;
  return is_native(op, context) && (is_slow == nullptr || is_slow(&op) == 0);
}

Route run_step(const Op& op, const Context& context) {
  if (is_empty(op)) return Route::kNative;
  if (is_native(op, context)) {
    launch_native(op, context);
    return Route::kNative;
  }
  if (compose(op, context)) return Route::kComposed;
  run_through_host(op, context);
  return Route::kHost;
}

Route run(const Op& op, const Context& context) {
  check_op(op);
  if (communicates(op.kind)) fail(ANYNPU_INVALID_ARGUMENT, "{} needs a group", name_of(op.kind));
  Recording recording(op, context);
  const Route route = run_step(op, context);
  recording.finish(route);
  counter(op.kind).add(route);
  return route;
}

Route copy(const Tensor& from, const Tensor& to, const Context& context) {
  return run_step(make_op(ANYNPU_OP_COPY, {&from, 1}, {&to, 1}), context);
}

Route eltwise(std::span<const Tensor> inputs, const Tensor& output, anynpu_reduce_op reduce,
              std::span<const double> scalars, const Context& context) {
  return run_step(make_op(ANYNPU_OP_ELTWISE, inputs, {&output, 1}, reduce, scalars), context);
}

}  // namespace anynpu
