// The functions that a row of the op table names, and what they work with.
#pragma once

#include <vector>

#include "anynpu/reference.h"
#include "ops/compose.h"

namespace anynpu {

// An op whose slots and attributes fit its row. Its rule checks the inputs against each other and
// says what the outputs are, which either checks those of the op or describes new ones.
class Inference {
 public:
  Inference(const OpRow& row, const Op& op, int ranks, std::vector<Tensor>* inferred)
      : op(op), ranks(ranks), row_(row), inferred_(inferred) {}

  // Where the caller may choose the first output's dtype.
  [[nodiscard]] anynpu_dtype chosen_dtype(anynpu_dtype otherwise) const {
    return op.output_count > 0 ? op.outputs[0].dtype : otherwise;
  }
  // Once for each slot, in order. An optional output that the op lacks is passed over.
  void output(anynpu_dtype dtype, std::span<const int64_t> shape);

  // These check one of the op's own tensors, and name it by its slot.
  void shape(const Tensor& t, std::span<const int64_t> expected) const;
  void dims(const Tensor& t, int expected) const;
  void dtype(const Tensor& t, anynpu_dtype expected) const;
  void floating(const Tensor& t) const;
  [[nodiscard]] std::string_view name(const Tensor& t) const;

  template <typename... Args>
  [[noreturn]] void refuse(std::format_string<Args...> text, Args&&... args) const {
    fail(ANYNPU_INVALID_ARGUMENT, "{}: {}", row_.name,
         std::format(text, std::forward<Args>(args)...));
  }

  const Op& op;
  const int ranks;

 private:
  const OpRow& row_;
  std::vector<Tensor>* inferred_;  // null when the op's own outputs are checked
  size_t next_output_ = 0;
};

struct OpRules {
  void (*infer)(Inference& call);
  // The reference.
  std::vector<reference::Expected> (*compute)(const Op& op,
                                              std::span<const reference::Values> inputs);
  // For one of kSampleDtypes. Null for an op that needs a group.
  std::vector<reference::Sample> (*samples)(anynpu_dtype dtype) = nullptr;
  // Optional: builds the op from others, for a plugin that declines it.
  Composer::Recipe decompose = nullptr;
  // For an op that the cpu plugin has no kernel for.
  bool host_runs_reference = false;
};

inline const OpRow& row_of(anynpu_op_kind kind) { return op_table::kRows.at(kind); }

void check_op(const OpRow& row, const Op& op, int group_size);

// Adding 1 to this is lost in a half type but not in a float32 accumulator. For the 32-bit types
// it has a bit that TF32, or float32, would drop.
constexpr reference::Number big_value(anynpu_dtype dtype) {
  if (is_half(dtype)) return dtype == ANYNPU_FLOAT16 ? 0x1p11 : 0x1p8;
  return dtype == ANYNPU_FLOAT32 ? 0x1p20 + 1 : 0x1p24 + 1;
}

}  // namespace anynpu
