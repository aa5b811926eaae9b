#include "anynpu/ops.h"
#include "ops/rules.h"

namespace anynpu::reference {

std::vector<Sample> samples(anynpu_dtype dtype) {
  std::vector<Sample> all;
  for (const OpRow& row : op_table::kRows) {
    if (row.rules->samples == nullptr) continue;
    for (Sample& sample : row.rules->samples(dtype)) {
      all.emplace_back(std::move(sample)).kind = row.kind;
    }
  }
  return all;
}

// The outputs start as NaN, which shows a kernel that reads them or leaves them alone.
SampleCall::SampleCall(const Sample& sample, void* device_block)
    : sample_(sample),
      device_block_(static_cast<std::byte*>(device_block)),
      image_(kBytes, std::byte{0xFF}) {
  for (const auto& [dtype, shape, values, by_columns] : sample.inputs) {
    const Tensor tensor = inputs_.emplace_back(
        place(by_columns ? transposed(contiguous_tensor(nullptr, dtype, {shape[1], shape[0]}))
                         : contiguous_tensor(nullptr, dtype, shape)));
    write(in_image(tensor), values);
    values_.push_back(read(in_image(tensor)));
  }
  const Tensor first = contiguous_tensor(nullptr, sample.output.dtype, sample.output.shape);
  op_ = make_op(sample.kind, inputs_, {&first, 1}, sample.reduce, sample.scalars);
  if (!sample.output.values.empty()) {
    encode(sample.output.values[0], first.dtype, element_.data());
    op_.value = element_.data();
  }
  outputs_ = infer_outputs(op_);
  for (Tensor& output : outputs_) {
    if (output.data == nullptr) output = place(output);
  }
  op_.outputs = outputs_.data();
  op_.output_count = outputs_.size();
}

// Aligned and padded as the allocator's blocks are.
Tensor SampleCall::place(Tensor tensor) {
  tensor.data = device_block_ + used_;
  used_ += round_up(static_cast<int64_t>(extent_bytes(tensor)) + 32, 512);
  if (used_ > kBytes) fail(ANYNPU_INTERNAL, "the sample '{}' is too large", sample_.name);
  return tensor;
}

Tensor SampleCall::in_image(Tensor tensor) const {
  tensor.data = image_.data() + (static_cast<std::byte*>(tensor.data) - device_block_);
  return tensor;
}

std::vector<Expected> SampleCall::expected() const {
  std::vector<Expected> outputs = outputs_for(op_, values_);
  for (size_t i = 0; sample_.is_exact && i < outputs.size(); ++i) {
    for (Number& value : outputs[i].values) value = rounded(value, outputs_[i].dtype);
    outputs[i].slack.clear();
  }
  return outputs;
}

bool SampleCall::is_right() const {
  for (size_t output = 0; const Expected& answer : expected()) {
    for (size_t i = 0; const Number got : read(in_image(outputs_[output++]))) {
      if (!answer.allows(i++, got)) return false;
    }
  }
  return true;
}

}  // namespace anynpu::reference
