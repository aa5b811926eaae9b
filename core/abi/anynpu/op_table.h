// The op table: one row for each op. Names, argument checks, outputs, dump records, graph nodes,
// known answers and the doctor's rows all come from it. docs/writing-a-plugin.md shows how to add
// a row. Header-only; a plugin may use it in constant expressions.
#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>
#include <string_view>

#include "anynpu/plugin.h"

namespace anynpu {

// One of an op's inputs or outputs. It has the same index in every call.
struct OpSlot {
  enum Trait : unsigned {
    kOptional = 1,  // see anynpu_op for how it is left out
    kList = 2,      // one tensor or more; the last slot only
    kUpdated = 4,   // an output that is the input of the same name, changed in place
    kStrided = 8,   // any strides; other slots are contiguous
  };

  std::string_view name;
  unsigned traits = 0;

  [[nodiscard]] constexpr bool is(Trait trait) const { return (traits & trait) != 0; }
};

// An argument that is not a tensor. Its type says which field of anynpu_op holds it.
struct OpAttribute {
  enum Type : uint8_t {
    kReduceOp,      // `reduce`
    kReal,          // the next of `scalars`
    kOptionalReal,  // the same; a call has all of these or none
    kRealList,      // the rest of `scalars`
    kElement,       // `value`, of the first output's dtype
    kChunkCount,    // `chunks`
  };

  std::string_view name;
  Type type = kReal;
};

template <typename T>
class ShortList {
 public:
  constexpr ShortList(std::initializer_list<T> items = {}) : size_(items.size()) {
    std::ranges::copy(items, items_.begin());
  }

  [[nodiscard]] constexpr size_t size() const { return size_; }
  [[nodiscard]] constexpr const T* begin() const { return items_.data(); }
  [[nodiscard]] constexpr const T* end() const { return begin() + size_; }
  constexpr const T& operator[](size_t index) const { return items_[index]; }

 private:
  std::array<T, 8> items_{};
  size_t size_;
};

// An op's functions: inference of its outputs, decomposition, reference and samples. Core defines
// them in src/ops/families.
struct OpRules;

struct OpRow {
  anynpu_op_kind kind;
  std::string_view name;
  ShortList<OpSlot> inputs;
  ShortList<OpSlot> outputs;
  ShortList<OpAttribute> attributes;
  const OpRules* rules;
  bool communicates = false;

  [[nodiscard]] constexpr size_t count(OpAttribute::Type type) const {
    return std::ranges::count(attributes, type, &OpAttribute::type);
  }
  // The index of the input that a kUpdated output changes.
  [[nodiscard]] constexpr size_t input_updated_by(const OpSlot& output) const {
    return std::ranges::find(inputs, output.name, &OpSlot::name) - inputs.begin();
  }
};

namespace op_table {

using enum OpSlot::Trait;
using enum OpAttribute::Type;

extern const OpRules kCopy, kFill, kEltwise, kMatmul, kFusedMatmul;
extern const OpRules kMxQuantize, kMxDequantize, kMxMatmul;
extern const OpRules kRmsNorm, kRmsNormBackward;

inline constexpr ShortList<OpSlot> kMatmulInputs{
    {"x", kStrided}, {"weight", kStrided}, {"bias", kStrided | kOptional}};
inline constexpr ShortList<OpAttribute> kFusedAttributes{{"reduce", kReduceOp},
                                                         {"chunks", kChunkCount}};

// In the order of anynpu_op_kind: kind, name, inputs, outputs, attributes, rules.
// clang-format off
inline constexpr auto kRows = std::to_array<OpRow>({
    {ANYNPU_OP_COPY, "copy", {{"from", kStrided}}, {{"to", kStrided}}, {}, &kCopy},
    {ANYNPU_OP_FILL, "fill", {}, {{"to", kStrided}}, {{"value", kElement}}, &kFill},
    {ANYNPU_OP_ELTWISE, "eltwise", {{"an input", kStrided | kList}}, {{"the output"}},
     {{"reduce", kReduceOp}, {"coefficients", kRealList}}, &kEltwise},
    {ANYNPU_OP_MATMUL, "matmul", kMatmulInputs, {{"the output"}},
     {{"alpha", kOptionalReal}, {"beta", kOptionalReal}}, &kMatmul},
    {ANYNPU_OP_MATMUL_ALL_REDUCE, "matmul_all_reduce", kMatmulInputs, {{"the output"}},
     kFusedAttributes, &kFusedMatmul, true},
    {ANYNPU_OP_MATMUL_REDUCE_SCATTER, "matmul_reduce_scatter", kMatmulInputs, {{"the output"}},
     kFusedAttributes, &kFusedMatmul, true},
    {ANYNPU_OP_ALL_GATHER_MATMUL, "all_gather_matmul", kMatmulInputs,
     {{"the output"}, {"gathered"}}, kFusedAttributes, &kFusedMatmul, true},
    {ANYNPU_OP_MX_QUANTIZE, "mx_quantize", {{"x"}}, {{"data"}, {"scale"}}, {}, &kMxQuantize},
    {ANYNPU_OP_MX_DEQUANTIZE, "mx_dequantize", {{"data"}, {"scale"}}, {{"the output"}}, {},
     &kMxDequantize},
    {ANYNPU_OP_MX_MATMUL, "mx_matmul",
     {{"a"}, {"a_scale"}, {"b"}, {"b_scale"}, {"bias", kOptional}}, {{"the output"}}, {},
     &kMxMatmul},
    {ANYNPU_OP_RMS_NORM, "rms_norm", {{"x"}, {"weight"}}, {{"y"}, {"rstd"}}, {{"eps", kReal}},
     &kRmsNorm},
    {ANYNPU_OP_RMS_NORM_BACKWARD, "rms_norm_backward", {{"grad"}, {"x"}, {"rstd"}, {"weight"}},
     {{"grad_x"}, {"grad_weight"}}, {}, &kRmsNormBackward},
});
// clang-format on

// One field of every row. Code that uses only such a column does not link to the rules.
template <auto Field>
inline constexpr auto kColumn = [] {
  std::array<std::remove_cvref_t<decltype(kRows[0].*Field)>, kRows.size()> column{};
  for (const OpRow& row : kRows) column.at(row.kind) = row.*Field;
  return column;
}();

static_assert(std::ranges::all_of(kRows,
                                  [](const OpRow& row) { return &kRows[row.kind] == &row; }));

}  // namespace op_table

inline constexpr auto kOpNames = op_table::kColumn<&OpRow::name>;

constexpr std::string_view name_of(anynpu_op_kind kind) { return kOpNames.at(kind); }
constexpr bool communicates(anynpu_op_kind kind) {
  constexpr const auto& kColumn = op_table::kColumn<&OpRow::communicates>;
  return static_cast<size_t>(kind) < kColumn.size() && kColumn[kind];
}

}  // namespace anynpu
