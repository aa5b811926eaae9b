#include "arena.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "report.h"

namespace anynpu::conformance {
namespace {

constexpr size_t kCapacity = 32 << 20;
constexpr size_t kGuardBytes = 512;
constexpr int kGuardValue = 0x5A;

}  // namespace

Arena::Arena(const Context& context) : context_(context) {
  const Plugin& plugin = *context.plugin;
  void* pinned = nullptr;
  plugin.check(plugin.runtime.device_alloc(kCapacity, &device_));
  plugin.check(plugin.runtime.pinned_alloc(2 * kCapacity, &pinned));
  before_ = static_cast<std::byte*>(pinned);
  after_ = before_ + kCapacity;
}

Arena::~Arena() {
  const auto& runtime = context_.plugin->runtime;
  runtime.stream_synchronize(context_.stream);
  runtime.device_free(device_, kCapacity);
  runtime.pinned_free(before_, 2 * kCapacity);
}

void Arena::clear() {
  outputs_.clear();
  std::memset(before_, kGuardValue, kGuardBytes);
  used_ = kGuardBytes;
}

Tensor Arena::tensor(anynpu_dtype dtype, const Shape& shape, Layout layout) {
  Shape stored = shape;
  if (layout == Layout::kTransposed) std::swap(stored.end()[-1], stored.end()[-2]);
  if (layout == Layout::kGaps) stored.back() = (2 * stored.back()) + 3;
  const size_t start = used_ + (layout == Layout::kOffset ? size_of(dtype) : 0);
  Tensor result = contiguous_tensor(static_cast<std::byte*>(device_) + start, dtype, stored);
  const size_t end =
      round_up(static_cast<int64_t>(start + extent_bytes(result)), 512) + kGuardBytes;
  if (end > kCapacity) fail(ANYNPU_INTERNAL, "the case does not fit in {} bytes", kCapacity);
  std::memset(before_ + used_, kGuardValue, end - used_);
  used_ = end;
  if (layout == Layout::kGaps) {
    result.shape[result.dims - 1] = shape.back();
    result.strides[result.dims - 1] = 2;
  }
  return layout == Layout::kTransposed ? transposed(result) : result;
}

Tensor Arena::tensor(anynpu_dtype dtype, const Shape& shape, const Values& values, Layout layout) {
  const Tensor result = tensor(dtype, shape, layout);
  write(result, values);
  return result;
}

std::vector<size_t> Arena::offsets_of(const Tensor& tensor) const {
  std::vector<size_t> offsets{
      static_cast<size_t>(static_cast<std::byte*>(tensor.data) - static_cast<std::byte*>(device_))};
  for (int d = 0; d < tensor.dims; ++d) {
    std::vector<size_t> next;
    next.reserve(offsets.size() * tensor.shape[d]);
    const size_t step = tensor.strides[d] * size_of(tensor.dtype);
    for (const size_t offset : offsets) {
      for (int64_t i = 0; i < tensor.shape[d]; ++i) next.push_back(offset + (i * step));
    }
    offsets = std::move(next);
  }
  return offsets;
}

void Arena::write(const Tensor& tensor, const Values& values) {
  for (size_t i = 0; const size_t offset : offsets_of(tensor)) {
    encode(values.at(i++), tensor.dtype, before_ + offset);
  }
}

void Arena::expect(const Tensor& tensor, Expected expected) {
  outputs_.emplace_back(tensor, std::move(expected));
}

void Arena::expect_reference(const Op& op) {
  std::vector<Values> inputs;
  for (const Tensor& input : inputs_of(op)) {
    Values& values = inputs.emplace_back();
    for (const size_t offset : offsets_of(input)) {
      values.push_back(decode(before_ + offset, input.dtype));
    }
  }
  const std::vector<Expected> expected = outputs_for(op, inputs);
  for (size_t i = 0; i < op.output_count; ++i) expect(op.outputs[i], expected[i]);
}

Values Arena::result(const Tensor& tensor) const {
  Values values;
  for (const size_t offset : offsets_of(tensor)) {
    values.push_back(decode(after_ + offset, tensor.dtype));
  }
  return values;
}

void Arena::run(const std::function<void()>& work) {
  copy_bytes(context_, device_, before_, used_, ANYNPU_HOST_TO_DEVICE);
  try {
    work();
  } catch (const Unsupported&) {
    synchronize(context_);  // the next case writes to what the upload reads
    throw;
  }
  copy_bytes(context_, after_, device_, used_, ANYNPU_DEVICE_TO_HOST);
  synchronize(context_);

  for (size_t output = 0; const auto& [tensor, expected] : outputs_) {
    for (size_t i = 0; const size_t offset : offsets_of(tensor)) {
      const Number got = decode(after_ + offset, tensor.dtype);
      if (!expected.allows(i, got)) {
        const Number want = expected.values[i];
        const Number slack = expected.slack.empty() ? 0 : expected.slack[i];
        require(false, "element {} of output {}, {}, is {}; expected {} within {:.3g}", i, output,
                describe(tensor), got, want, slack);
      }
      std::memcpy(before_ + offset, after_ + offset, size_of(tensor.dtype));
      ++i;
    }
    ++output;
  }
  const std::byte* changed = std::mismatch(before_, before_ + used_, after_).first;
  require(changed == before_ + used_, "byte {} of {}, which is in no output, has changed",
          changed - before_, used_);
}

}  // namespace anynpu::conformance
