// Sends each op to the plugin or to its CPU kernel, and counts where it went.
#include <atomic>
#include <set>

#include "bridge.h"
#include "device/fallback.h"
#include "device/kernels.h"
#include "device/plugin_ops.h"
#include "device/streams.h"

namespace anynpu::torch_ext::device {
namespace {

// Composite ops that look at the device to choose a kernel, or that touch memory directly.
const std::set<std::string_view> kHostComposites{
    "aten::mode.values",
    "aten::convolution",
    "aten::_convolution",
    "aten::convolution_backward",
    "aten::_grid_sampler_2d_cpu_fallback",
    "aten::_grid_sampler_2d_cpu_fallback_backward",
    "aten::choose_qparams_optimized",
    "aten::_rowwise_prune",
    "aten::_saturate_weight_to_fp16",
};

void count(Counter& calls, const c10::OperatorHandle& op, Route route) {
  calls.add(route);
  static std::atomic<bool> told = false;
  if (route != Route::kHost || host_memory() || told.exchange(true)) return;
  log(ANYNPU_LOG_WARNING,
      std::format("the {} plugin has no kernel for {}, so it runs on the host, which is slow; "
                  "anynpu.stats() lists every such op under \"host\"",
                  plugin().name, op.schema().name()));
}

void fall_back(Counter& calls, const c10::OperatorHandle& op, c10::Stack& stack) {
  translate_errors([&] { run_on_cpu(op, stack); });
  count(calls, op, Route::kHost);
}

// For other libraries' ops, which may come and go.
void fall_back_by_name(const c10::OperatorHandle& op, c10::Stack* stack) {
  fall_back(counter(op.schema().name()), op, *stack);
}

class RoutedKernel final : public c10::OperatorKernel {
 public:
  RoutedKernel(const c10::FunctionSchema& schema, PluginOp plugin_op)
      : calls_(counter(schema.name())), plugin_op_(plugin_op), arity_(schema.arguments().size()) {
    for (size_t i = 0; i < arity_; ++i) {
      if (schema.is_mutable({c10::SchemaArgType::input, i})) out_ = i;
    }
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, c10::Stack* stack) {
    if (plugin_op_ != nullptr) {
      const std::span arguments = std::span(*stack).last(arity_);
      const at::Tensor out = out_ ? arguments[*out_].toTensor() : at::Tensor();
      if (auto served = translate_errors([&] { return plugin_op_(arguments, out); })) {
        stack->resize(stack->size() - arity_);
        stack->emplace_back(std::move(served->result));
        count(calls_, op, served->route);
        return;
      }
    }
    fall_back(calls_, op, *stack);
  }

 private:
  Counter& calls_;
  PluginOp plugin_op_;
  size_t arity_;
  std::optional<size_t> out_;
};

}  // namespace

// A catch-all fallback is not enough: it loses to composite kernels, which would take apart ops
// that the CPU has a fused kernel for.
void install_routed_kernels() {
  using enum c10::DispatchKey;
  torch::Library& library = kernels_for("aten", PrivateUse1);
  if (!host_memory()) {
    for (const CardBinding::Install install : CardBinding::all()) install(library);
  }
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& id : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(id);
    if (!op || id.getNamespace() != "aten" || op->hasKernelForDispatchKey(PrivateUse1)) continue;
    const std::string name = c10::toString(id);
    const PluginOp plugin_op = find_plugin_op(name);
    if (plugin_op != nullptr || op->hasKernelForDispatchKey(CPU) ||
        kHostComposites.contains(name)) {
      library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(
                                     std::make_unique<RoutedKernel>(op->schema(), plugin_op)));
    }
  }
  kernels_for("_", PrivateUse1)
      .fallback(torch::CppFunction::makeFromBoxedFunction<&fall_back_by_name>());
}

}  // namespace anynpu::torch_ext::device
