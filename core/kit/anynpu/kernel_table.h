// Makes a plugin's ops table from one list of its kernels:
//
//   inline constexpr auto kKernels = std::to_array<support::Kernel>({
//       {ANYNPU_OP_COPY, run_copy, supports_copy},
//   });
//   ... .ops = &support::kOpsTable<kKernels>
#pragma once

#include "anynpu/plugin_support.h"

#pragma GCC visibility push(hidden)
namespace anynpu::support {

// The functions are those of anynpu_ops_table, and may throw. All but `run` are optional.
struct Kernel {
  anynpu_op_kind kind{};
  void (*run)(const Op& op, const anynpu_call& call) = nullptr;
  bool (*supports)(const Op& op) = nullptr;  // null: every op of the kind
  bool (*is_slow)(const Op& op) = nullptr;
  bool (*reserve)(const Op& op) = nullptr;
};

template <const auto& Kernels>
class KernelTable {
 public:
  static bool supports(const Op* op) {
    return static_cast<size_t>(op->kind) < kByKind.size() && kByKind[op->kind].run != nullptr &&
           ask(&Kernel::supports, *op, true);
  }
  static bool is_slow(const Op* op) { return ask(&Kernel::is_slow, *op, false); }
  static bool reserve(const Op* op) { return ask(&Kernel::reserve, *op, true); }

  static void launch(const Op* op, const anynpu_call* call) {
    if (!supports(op) || !reserve(op)) {
      fail(ANYNPU_UNSUPPORTED, "no kernel takes this {} to {}", name_of(op->kind),
           describe(op->outputs[0]));
    }
    kByKind[op->kind].run(*op, *call);
  }

 private:
  static constexpr auto kByKind = [] {
    std::array<Kernel, kOpNames.size()> by_kind{};
    for (const Kernel& kernel : Kernels) by_kind.at(kernel.kind) = kernel;
    return by_kind;
  }();

  static bool ask(bool (*Kernel::*question)(const Op&), const Op& op, bool otherwise) {
    const auto function = kByKind.at(op.kind).*question;
    return function != nullptr ? function(op) : otherwise;
  }
};

template <const auto& Kernels>
inline constexpr anynpu_ops_table kOpsTable{
    .size = sizeof(anynpu_ops_table),
    .supports = guarded_query<KernelTable<Kernels>::supports>,
    .launch = guarded<KernelTable<Kernels>::launch>,
    .is_slow = guarded_query<KernelTable<Kernels>::is_slow>,
    .reserve = guarded_query<KernelTable<Kernels>::reserve>,
};

}  // namespace anynpu::support
#pragma GCC visibility pop
