#include "ops/compose.h"

#include <algorithm>
#include <functional>
#include <vector>

#include "anynpu/ops.h"
#include "anynpu/workspace.h"
#include "tracker/work_tracker.h"

namespace anynpu {
namespace {

// Every recipe runs twice: as a trial that only asks the plugin, then, if each step is possible,
// for real. So a recipe that fails half way has queued nothing.
class Composer {
 public:
  Composer(const Context& context, bool trial)
      : context_(context), trial_(trial), workspace_(context) {}

  bool run(const Op& op) {
    if (element_count(op.outputs[0]) == 0 || native(op)) return true;
    switch (op.kind) {
      case ANYNPU_OP_COPY:
        if (op.inputs[0].dtype != op.outputs[0].dtype) {
          return attempt(&Composer::convert_packed, op);
        }
        return copy_as_bytes(op.inputs[0], op.outputs[0]);
      case ANYNPU_OP_FILL:
        return fill_from_bytes(op);
      case ANYNPU_OP_ELTWISE:
        return attempt(&Composer::with_packed_inputs, op) || attempt(&Composer::fold_pairs, op);
      case ANYNPU_OP_MATMUL:
        return matmul(op);
      default:
        return false;
    }
  }

  bool attempt(bool (Composer::*recipe)(const Op&), const Op& op) {
    Composer trial(context_, true);
    if (!(trial.*recipe)(op)) return false;
    Composer real(context_, false);
    return trial_ || (real.*recipe)(op);
  }

 private:
  bool native(const Op& op) {
    if (!is_native(op, context_)) return false;
    if (!trial_) launch_native(op, context_);
    return true;
  }

  Tensor temporary(anynpu_dtype dtype, std::span<const int64_t> shape) {
    if (!trial_) return workspace_.tensor(dtype, shape);
    // Plugins may look at addresses, so each is distinct and aligned like a real one.
    const Tensor fake = contiguous_tensor(reinterpret_cast<void*>(fake_address_), dtype, shape);
    fake_address_ += round_up(static_cast<int64_t>(extent_bytes(fake)) + 1, 512);
    return fake;
  }

  bool copy(const Tensor& from, const Tensor& to) {
    return run(make_op(ANYNPU_OP_COPY, {&from, 1}, {&to, 1}));
  }

  // Replaces the tensor by a contiguous one of that dtype, unless it is one.
  bool pack(Tensor& tensor, anynpu_dtype dtype) {
    if (tensor.dtype == dtype && is_contiguous(tensor)) return true;
    const Tensor source = std::exchange(tensor, temporary(dtype, shape_of(tensor)));
    return copy(source, tensor);
  }

  bool with_inputs(Op op, std::span<const Tensor> inputs, bool (Composer::*recipe)(const Op&)) {
    op.inputs = inputs.data();
    return (this->*recipe)(op);
  }

  bool with_packed_inputs(const Op& op) {
    std::vector inputs(op.inputs, op.inputs + op.input_count);
    return std::ranges::all_of(inputs, [&](Tensor& input) { return pack(input, input.dtype); }) &&
           with_inputs(op, inputs, &Composer::native);
  }

  bool native_or_packed(const Op& op) {
    return native(op) || attempt(&Composer::with_packed_inputs, op);
  }

  // For a device that converts only contiguous tensors.
  bool convert_packed(const Op& op) {
    Tensor from = op.inputs[0];
    const Tensor& to = op.outputs[0];
    const Tensor packed = is_contiguous(to) ? to : temporary(to.dtype, shape_of(to));
    return pack(from, from.dtype) && native(make_op(op.kind, {&from, 1}, {&packed, 1})) &&
           (is_contiguous(to) || copy(packed, to));
  }

  bool copy_as_bytes(Tensor from, Tensor to) {
    if (is_contiguous(from) && is_contiguous(to)) {
      if (!trial_) {
        copy_bytes(context_, to.data, from.data, extent_bytes(to), ANYNPU_DEVICE_TO_DEVICE);
      }
      return true;
    }
    // Each element becomes a last dim of bytes.
    if (from.dims == ANYNPU_MAX_DIMS) return false;
    for (Tensor* tensor : {&from, &to}) {
      const auto size = static_cast<int64_t>(size_of(std::exchange(tensor->dtype, ANYNPU_UINT8)));
      for (int d = 0; d < tensor->dims; ++d) tensor->strides[d] *= size;
      tensor->shape[tensor->dims] = size;
      tensor->strides[tensor->dims++] = 1;
    }
    return native(make_op(ANYNPU_OP_COPY, {&from, 1}, {&to, 1}));
  }

  bool fill_from_bytes(const Op& op) {
    const Tensor& to = op.outputs[0];
    const std::span bytes(static_cast<const uint8_t*>(op.value), size_of(to.dtype));
    if (is_contiguous(to) && std::ranges::count(bytes, bytes[0]) == std::ssize(bytes)) {
      if (!trial_) set_bytes(context_, to.data, bytes[0], extent_bytes(to));
      return true;
    }
    // Set byte by byte: an upload would have to wait, since `value` lives for this call only.
    const Tensor element = temporary(to.dtype, {});
    for (size_t i = 0; i < bytes.size() && !trial_; ++i) {
      set_bytes(context_, static_cast<std::byte*>(element.data) + i, bytes[i], 1);
    }
    return copy(broadcast_to(element, shape_of(to)), to);
  }

  // Fills with the identity of addition, which for floats is -0.
  bool clear(const Tensor& tensor, bool negative) {
    std::array<uint8_t, 8> value{};
    if (negative && is_float(tensor.dtype)) value.at(size_of(tensor.dtype) - 1) = 0x80;
    Op op = make_op(ANYNPU_OP_FILL, {}, {&tensor, 1});
    op.value = value.data();
    return run(op);
  }

  // Any number of inputs, two at a time, in an accumulator that is rounded once.
  bool fold_pairs(const Op& op) {
    const Tensor& output = op.outputs[0];
    const anynpu_dtype dtype = op.inputs[0].dtype;
    const bool averages = op.reduce == ANYNPU_AVG;
    if (averages && is_integral(dtype)) return false;
    const anynpu_reduce_op reduce =
        averages || op.reduce == ANYNPU_PREMUL_SUM ? ANYNPU_SUM : op.reduce;
    const auto weight = [&](size_t i) {
      return averages || i >= op.scalar_count ? 1 : op.scalars[i];
    };
    if (op.input_count == 1 && !averages && weight(0) == 1) return copy(op.inputs[0], output);

    const bool rounds = !is_integral(dtype) && (reduce == ANYNPU_SUM || reduce == ANYNPU_PRODUCT);
    const anynpu_dtype wide = rounds && dtype != ANYNPU_FLOAT64 ? ANYNPU_FLOAT32 : dtype;
    const Tensor total = temporary(wide, shape_of(output));
    const Tensor widened = wide != dtype || averages ? temporary(wide, shape_of(output)) : Tensor{};
    const auto fold = [&](const Tensor& into, const Tensor& input, double factor) {
      const std::array pair{into, input};
      const std::array factors{1.0, factor};
      return native_or_packed(make_op(ANYNPU_OP_ELTWISE, pair, {&into, 1}, reduce,
                                      std::span(factors).first(factor == 1 ? 0 : 2)));
    };

    const bool starts_as_first = weight(0) == 1;
    if (!(starts_as_first ? copy(op.inputs[0], total) : clear(total, true))) return false;
    for (size_t i = starts_as_first ? 1 : 0; i < op.input_count; ++i) {
      if (wide != dtype && !copy(op.inputs[i], widened)) return false;
      if (!fold(total, wide != dtype ? widened : op.inputs[i], weight(i))) return false;
    }
    if (!averages) return copy(total, output);
    const double divisor =
        op.scalar_count > 0 ? op.scalars[0] : static_cast<double>(op.input_count);
    return clear(widened, true) && fold(widened, total, 1 / divisor) && copy(widened, output);
  }

  bool matmul(const Op& op) {
    const Tensor& x = op.inputs[0];
    const bool plain = bias_of(op) == nullptr && (op.scalar_count == 0 || op.scalars[0] == 1);
    if (plain && x.shape[x.dims - 1] == 0) return clear(op.outputs[0], false);
    if (attempt(&Composer::with_packed_inputs, op)) return true;
    if (x.dims == 3) return attempt(&Composer::matmul_each, op);
    if (plain) return is_half(x.dtype) && attempt(&Composer::matmul_widened, op);
    if (attempt(&Composer::matmul_then_add<true>, op)) return true;
    // A device that can't convert dtypes has to round a half product before it adds the bias. It
    // must not do so before alpha, which may bring an overflowing product back into range.
    const bool scales = op.scalar_count != 0 && op.scalars[0] != 1;
    return !scales && attempt(&Composer::matmul_then_add<false>, op);
  }

  bool matmul_each(const Op& op) {
    const auto matrix = [](const Tensor& batch, int64_t index) {
      Tensor result = slice(batch, 0, index, 1);
      std::shift_left(result.shape, result.shape + 3, 1);
      std::shift_left(result.strides, result.strides + 3, 1);
      result.dims = 2;
      return result;
    };
    for (int64_t i = 0; i < op.outputs[0].shape[0]; ++i) {
      const std::array inputs{matrix(op.inputs[0], i), matrix(op.inputs[1], i)};
      const Tensor output = matrix(op.outputs[0], i);
      if (!run(make_op(op.kind, inputs, {&output, 1}, op.reduce, scalars_of(op)))) return false;
    }
    return true;
  }

  bool matmul_widened(const Op& op) {
    std::array inputs{op.inputs[0], op.inputs[1]};
    const Tensor& output = op.outputs[0];
    const bool narrows = output.dtype != ANYNPU_FLOAT32;
    const Tensor product = narrows ? temporary(ANYNPU_FLOAT32, shape_of(output)) : output;
    return pack(inputs[0], ANYNPU_FLOAT32) && pack(inputs[1], ANYNPU_FLOAT32) &&
           run(make_op(op.kind, inputs, {&product, 1})) && (!narrows || copy(product, output));
  }

  template <bool kWide>
  bool matmul_then_add(const Op& op) {
    const Tensor& output = op.outputs[0];
    const anynpu_dtype dtype = kWide && is_half(output.dtype) ? ANYNPU_FLOAT32 : output.dtype;
    std::vector terms{temporary(dtype, shape_of(output))};
    if (!run(make_op(op.kind, inputs_of(op).first(2), terms))) return false;
    // With beta 0 the bias is not read, even where it is NaN.
    const bool ignores_bias = op.scalar_count != 0 && op.scalars[1] == 0;
    if (const Tensor* bias = bias_of(op); bias != nullptr && !ignores_bias) {
      Tensor term = *bias;
      if (term.dtype != dtype && !pack(term, dtype)) return false;
      terms.push_back(broadcast_to(term, shape_of(output)));
    }
    return run(make_op(ANYNPU_OP_ELTWISE, terms, {&output, 1}, ANYNPU_SUM,
                       scalars_of(op).first(std::min(op.scalar_count, terms.size()))));
  }

  const Context& context_;
  bool trial_;
  Workspace workspace_;
  uintptr_t fake_address_ = uintptr_t{1} << 60;
};

}  // namespace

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
  return Composer(context, false).attempt(&Composer::run, op);
}

}  // namespace anynpu
