#include "device/optimizers.h"

#include <ATen/Dispatch.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <vector>

#include "dense.h"

namespace anynpu::torch_ext::device {
namespace {

constexpr std::string_view kSgd = "aten::_fused_sgd_";
constexpr auto kOptimizers = std::to_array<std::string_view>(
    {kSgd, "aten::_fused_adam_", "aten::_fused_adamw_", "aten::_fused_adagrad_"});
// Positions in the schemas. Only SGD has momentum.
constexpr size_t kParameters = 0;
constexpr size_t kGradients = 1;
constexpr size_t kMomentum = 2;

// The arguments of one call, in which each list is empty or has one tensor for each parameter.
struct OptimizerStep {
  const c10::OperatorHandle& op;
  c10::Stack values;

  c10::IValue& named(std::string_view name) {
    return values[op.schema().argumentIndexWithName(name).value()];
  }
  [[nodiscard]] const std::string& name_at(size_t position) const {
    return op.schema().arguments()[position].name();
  }
  [[nodiscard]] size_t count_at(size_t position) const {
    return values[position].isTensorList() ? values[position].toListRef().size() : 0;
  }
  [[nodiscard]] at::Tensor first_at(size_t position) const {
    return values[position].toListRef()[0].toTensor();
  }

  [[nodiscard]] OptimizerStep for_parameter(size_t index) const {
    OptimizerStep one = *this;
    for (size_t i = 0; i < values.size(); ++i) {
      if (count_at(i) == 0) continue;
      TORCH_CHECK(count_at(i) == count_at(kParameters), op.schema().name(), ": '", name_at(i),
                  "' has ", count_at(i), " tensors; expected ", count_at(kParameters));
      one.values[i] = c10::List<at::Tensor>({values[i].toListRef()[index].toTensor()});
    }
    return one;
  }
};

// The kernels ignore strides: they walk one run of memory in each of a parameter's tensors.
void run_in_one_layout(OptimizerStep step) {
  const at::Tensor parameter = step.first_at(kParameters);
  c10::SmallVector<size_t> positions;
  bool is_aligned = parameter.is_non_overlapping_and_dense();
  for (size_t i = 0; i < step.values.size(); ++i) {
    if (step.count_at(i) == 0 || step.name_at(i) == "state_steps") continue;
    const at::Tensor tensor = step.first_at(i);
    TORCH_CHECK(tensor.sizes() == parameter.sizes(), step.op.schema().name(), ": a tensor in '",
                step.name_at(i), "' has shape ", tensor.sizes(), "; expected ", parameter.sizes());
    is_aligned = is_aligned && tensor.strides() == parameter.strides();
    positions.push_back(i);
  }
  const bool unscales = !step.named("grad_scale").isNone();
  std::vector<std::pair<at::Tensor, at::Tensor>> written;
  for (const size_t i : positions) {
    const at::Tensor tensor = step.first_at(i);
    if (is_aligned || tensor.is_contiguous()) continue;
    const at::Tensor dense = dense_copy(tensor);
    step.values[i] = c10::List<at::Tensor>({dense});
    if (i != kGradients || unscales) written.emplace_back(tensor, dense);
  }
  step.op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &step.values);
  for (const auto& [tensor, dense] : written) assign(tensor, dense);
}

// SGD keeps its new momentum buffers even if their first step is skipped, and calls no later step
// the first. Such a buffer is filled with -0. That mark survives a checkpoint and counts as zero.
constexpr double kUnstarted = -0.0;

bool is_unstarted(const at::Tensor& momentum) {
  const at::Tensor dense =
      momentum.is_non_overlapping_and_dense() ? momentum : dense_copy(momentum);
  return AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, dense.scalar_type(), "sgd", [&] {
    const std::span elements(dense.const_data_ptr<scalar_t>(), dense.numel());
    return std::ranges::all_of(elements, [](double x) { return x == 0 && std::signbit(x); });
  });
}

void run_sgd_with_momentum(OptimizerStep step, bool is_skipped) {
  const at::Tensor momentum = step.first_at(kMomentum);
  c10::IValue& is_first = step.named("is_first_step");
  if (is_skipped) {
    if (is_first.toBool()) momentum.fill_(kUnstarted);
    return;
  }
  is_first = is_first.toBool() || is_unstarted(momentum);
  run_in_one_layout(std::move(step));
  // Maximizing with a gradient of zero gives the mark by chance.
  if (is_unstarted(momentum)) momentum.zero_();
}

}  // namespace

bool is_fused_optimizer(const c10::FunctionSchema& schema) {
  return std::ranges::find(kOptimizers, schema.name()) != kOptimizers.end();
}

void run_fused_optimizer(const c10::OperatorHandle& op, c10::Stack& stack) {
  const std::span arguments = std::span(stack).last(op.schema().arguments().size());
  OptimizerStep all{.op = op, .values = {arguments.begin(), arguments.end()}};
  stack.resize(stack.size() - arguments.size());

  // GradScaler adds up one flag for each device. The kernels skip only for 1, and the optimizers
  // subtract the flag from their step counts.
  const auto found_inf = all.named("found_inf").toOptional<at::Tensor>();
  const bool is_skipped = found_inf && found_inf->is_nonzero();
  if (is_skipped) found_inf->fill_(1);

  const bool has_momentum = op.schema().name() == kSgd && all.count_at(kMomentum) > 0;
  for (size_t index = 0; index < all.count_at(kParameters); ++index) {
    if (has_momentum) {
      run_sgd_with_momentum(all.for_parameter(index), is_skipped);
    } else if (!is_skipped) {
      run_in_one_layout(all.for_parameter(index));
    }
  }
}

}  // namespace anynpu::torch_ext::device
