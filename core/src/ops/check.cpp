// Holds an op to its row of the table, so that plugins need not check their arguments.
#include <algorithm>

#include "anynpu/ops.h"
#include "ops/rules.h"

namespace anynpu {
namespace {

const OpSlot& slot_at(const ShortList<OpSlot>& slots, size_t index) {
  return slots[std::min(index, slots.size() - 1)];
}

bool takes_count(const ShortList<OpSlot>& slots, size_t count) {
  if (count > slots.size()) return slots.size() > 0 && slot_at(slots, count).is(OpSlot::kList);
  return std::all_of(slots.begin() + count, slots.end(),
                     [](const OpSlot& slot) { return slot.is(OpSlot::kOptional); });
}

void check_slots(const Inference& call, std::string_view role, const ShortList<OpSlot>& slots,
                 std::span<const Tensor> tensors, bool needs_data) {
  if (!takes_count(slots, tensors.size())) {
    std::vector<std::string> names;
    for (const OpSlot& slot : slots) {
      names.push_back(std::format("{}{}", slot.name, slot.is(OpSlot::kOptional) ? "?" : ""));
    }
    call.refuse("got {} {}; expected ({})", tensors.size(), role, join(names));
  }
  for (size_t i = 0; const Tensor& t : tensors) {
    if (t.dims < 0 || t.dims > ANYNPU_MAX_DIMS || static_cast<size_t>(t.dtype) >= kDtypes.size()) {
      call.refuse("a tensor has an unknown dtype, or not 0 to {} dims", ANYNPU_MAX_DIMS);
    }
    for (int d = 0; d < t.dims; ++d) {
      if (t.shape[d] < 0 || t.strides[d] < 0) {
        call.refuse("{} has a negative size or stride", describe(t));
      }
    }
    if (needs_data && t.data == nullptr && element_count(t) > 0) {
      call.refuse("{} has no data", describe(t));
    }
    const OpSlot& slot = slot_at(slots, i++);
    if (!slot.is(OpSlot::kStrided) && !is_contiguous(t)) {
      call.refuse("{} is strided; expected it to be contiguous", slot.name);
    }
  }
}

void check_attributes(const Inference& call, const OpRow& row) {
  const Op& op = call.op;
  size_t required = 0;
  size_t optional = 0;
  for (const auto& [name, type] : row.attributes) {
    if (type == OpAttribute::kReduceOp && static_cast<size_t>(op.reduce) >= kReduceOpNames.size()) {
      call.refuse("unknown reduce op");
    }
    if (type == OpAttribute::kElement && op.value == nullptr) {
      call.refuse("{} is null; expected one element", name);
    }
    if (type == OpAttribute::kChunkCount && op.chunks < 0) {
      call.refuse("{} is {}; expected 0 or more", name, op.chunks);
    }
    if (type == OpAttribute::kReal) ++required;
    if (type == OpAttribute::kOptionalReal) ++optional;
    if (type == OpAttribute::kRealList && op.scalar_count > required) {
      optional = op.scalar_count - required;
    }
  }
  if (op.scalar_count != required && op.scalar_count != required + optional) {
    call.refuse("got {} scalars; expected {}{}", op.scalar_count, required,
                optional > 0 ? std::format(" or {}", required + optional) : "");
  }
}

const OpRow& known_row(anynpu_op_kind kind) {
  if (static_cast<size_t>(kind) >= op_table::kRows.size()) {
    fail(ANYNPU_INVALID_ARGUMENT, "unknown op kind {}", static_cast<int>(kind));
  }
  return row_of(kind);
}

}  // namespace

void Inference::output(anynpu_dtype expected_dtype, std::span<const int64_t> expected_shape) {
  const size_t index = next_output_++;
  const OpSlot& slot = slot_at(row_.outputs, index);
  const Tensor* updated =
      slot.is(OpSlot::kUpdated) ? &op.inputs[row_.input_updated_by(slot)] : nullptr;
  if (inferred_ != nullptr) {
    inferred_->push_back(
        updated != nullptr ? *updated : contiguous_tensor(nullptr, expected_dtype, expected_shape));
    return;
  }
  if (slot.is(OpSlot::kOptional) && optional_slot(outputs_of(op), index) == nullptr) return;
  const Tensor& given = op.outputs[index];
  shape(given, expected_shape);
  dtype(given, expected_dtype);
  if (updated != nullptr && (given.data != updated->data ||
                             !std::ranges::equal(strides_of(given), strides_of(*updated)))) {
    refuse("{} is updated in place; expected the same tensor as input and output", slot.name);
  }
}

std::string_view Inference::name(const Tensor& t) const {
  for (size_t i = 0; i < op.input_count; ++i) {
    if (&op.inputs[i] == &t) return slot_at(row_.inputs, i).name;
  }
  return slot_at(row_.outputs, &t - op.outputs).name;
}

void Inference::shape(const Tensor& t, std::span<const int64_t> expected) const {
  if (!std::ranges::equal(shape_of(t), expected)) {
    refuse("{} is {}; expected the shape [{}]", name(t), describe(t), join(expected));
  }
}

void Inference::dims(const Tensor& t, int expected) const {
  if (t.dims != expected) refuse("{} is {}; expected {} dims", name(t), describe(t), expected);
}

void Inference::dtype(const Tensor& t, anynpu_dtype expected) const {
  if (t.dtype != expected) refuse("{} is {}; expected {}", name(t), describe(t), name_of(expected));
}

void Inference::floating(const Tensor& t) const {
  if (!is_float(t.dtype)) {
    refuse("{} is {}; expected float16, bfloat16, float32 or float64", name(t), describe(t));
  }
}

void check_op(const OpRow& row, const Op& op, int group_size) {
  Inference call(row, op, group_size, nullptr);
  check_slots(call, "inputs", row.inputs, inputs_of(op), true);
  check_slots(call, "outputs", row.outputs, outputs_of(op), true);
  check_attributes(call, row);
  row.rules->infer(call);
}

void check_op(const Op& op, int group_size) { check_op(known_row(op.kind), op, group_size); }

std::vector<Tensor> infer_outputs(const Op& op, int group_size) {
  const OpRow& row = known_row(op.kind);
  std::vector<Tensor> outputs;
  Inference call(row, op, group_size, &outputs);
  check_slots(call, "inputs", row.inputs, inputs_of(op), false);
  check_attributes(call, row);
  row.rules->infer(call);
  return outputs;
}

void alias_updated_outputs(anynpu_op_kind kind, std::span<const Tensor> inputs,
                           std::span<Tensor> outputs) {
  const OpRow& row = row_of(kind);
  for (size_t i = 0; i < outputs.size(); ++i) {
    const OpSlot& slot = slot_at(row.outputs, i);
    if (!slot.is(OpSlot::kUpdated)) continue;
    if (const size_t input = row.input_updated_by(slot); input < inputs.size()) {
      outputs[i] = inputs[input];
    }
  }
}

}  // namespace anynpu
