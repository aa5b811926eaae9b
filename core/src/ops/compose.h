// Builds an op that a plugin lacks from those that it has.
#pragma once

#include "anynpu/workspace.h"

namespace anynpu {

void launch_native(const Op& op, const Context& context);

// Queues the op if every step of it can stay on the device. Otherwise does nothing.
bool compose(const Op& op, const Context& context);

// What a decomposition is written with. Every recipe runs twice: as a trial that only asks the
// plugin, then, if each step is possible, for real. So a recipe that fails half way has queued
// nothing. Each step returns whether it is possible.
class Composer {
 public:
  using Recipe = bool (*)(Composer& composer, const Op& op);

  Composer(const Context& context, bool trial)
      : context_(context), trial_(trial), workspace_(context) {}

  // By the plugin's kernel, or else by the op's decomposition.
  bool run(const Op& op);
  bool native(const Op& op);
  // For a recipe that has an alternative.
  bool attempt(Recipe recipe, const Op& op);

  Tensor temporary(anynpu_dtype dtype, std::span<const int64_t> shape);
  bool copy(const Tensor& from, const Tensor& to);
  // Replaces the tensor by a contiguous one of that dtype, unless it is one.
  bool pack(Tensor& tensor, anynpu_dtype dtype);
  // Fills with 0, or with -0, which is the identity of addition for floats.
  bool clear(const Tensor& tensor, bool negative = false);
  // For a step that is a call of the runtime: queue(context).
  template <typename Queue>
  bool on_stream(const Queue& queue) {
    if (!trial_) queue(context_);
    return true;
  }

 private:
  const Context& context_;
  bool trial_;
  Workspace workspace_;
  uintptr_t fake_address_ = uintptr_t{1} << 60;
};

// A recipe for any op: the plugin's kernel on contiguous copies of the inputs.
bool with_packed_inputs(Composer& composer, const Op& op);

}  // namespace anynpu
