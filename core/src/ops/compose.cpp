#include "ops/compose.h"

#include <algorithm>
#include <vector>

#include "anynpu/ops.h"
#include "ops/rules.h"
#include "tracker/work_tracker.h"

namespace anynpu {

bool Composer::run(const Op& op) {
  if (is_empty(op) || native(op)) return true;
  const Recipe decompose = row_of(op.kind).rules->decompose;
  return decompose != nullptr && decompose(*this, op);
}

bool Composer::native(const Op& op) {
  if (!is_native(op, context_)) return false;
  if (!trial_) launch_native(op, context_);
  return true;
}

bool Composer::attempt(Recipe recipe, const Op& op) {
  Composer trial(context_, true);
  if (!recipe(trial, op)) return false;
  Composer real(context_, false);
  return trial_ || recipe(real, op);
}

Tensor Composer::temporary(anynpu_dtype dtype, std::span<const int64_t> shape) {
  if (!trial_) return workspace_.tensor(dtype, shape);
  // Plugins may look at addresses, so each is distinct and aligned like a real one.
  const Tensor fake = contiguous_tensor(reinterpret_cast<void*>(fake_address_), dtype, shape);
  fake_address_ += round_up(static_cast<int64_t>(extent_bytes(fake)) + 1, 512);
  return fake;
}

bool Composer::copy(const Tensor& from, const Tensor& to) {
  return run(make_op(ANYNPU_OP_COPY, {&from, 1}, {&to, 1}));
}

bool Composer::pack(Tensor& tensor, anynpu_dtype dtype) {
  if (tensor.dtype == dtype && is_contiguous(tensor)) return true;
  const Tensor source = std::exchange(tensor, temporary(dtype, shape_of(tensor)));
  return copy(source, tensor);
}

bool Composer::clear(const Tensor& tensor, bool negative) {
  std::array<uint8_t, 8> value{};
  if (negative && is_float(tensor.dtype)) value.at(size_of(tensor.dtype) - 1) = 0x80;
  Op op = make_op(ANYNPU_OP_FILL, {}, {&tensor, 1});
  op.value = value.data();
  return run(op);
}

bool with_packed_inputs(Composer& composer, const Op& op) {
  std::vector inputs(op.inputs, op.inputs + op.input_count);
  Op packed = op;
  packed.inputs = inputs.data();
  return std::ranges::all_of(inputs, [&](Tensor& t) { return composer.pack(t, t.dtype); }) &&
         composer.native(packed);
}

void launch_native(const Op& op, const Context& context) {
  const DeviceGuard guard(context);
  Workspace workspace(context);
  const anynpu_call call = workspace.call();
  WorkTracker::Launch launch(context);
  launch.reads(inputs_of(op));
  launch.writes(outputs_of(op));
  context.plugin->check(context.plugin->ops.launch(&op, &call));
}

bool compose(const Op& op, const Context& context) {
  const auto whole = [](Composer& composer, const Op& step) { return composer.run(step); };
  return Composer(context, false).attempt(whole, op);
}

}  // namespace anynpu
