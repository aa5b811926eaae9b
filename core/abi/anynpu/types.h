// Names, sizes and small helpers for the ABI's value types. Header-only.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

#include "anynpu/error.h"
#include "anynpu/op_table.h"
#include "anynpu/plugin.h"

namespace anynpu {

using Tensor = anynpu_tensor;
using Op = anynpu_op;
using Collective = anynpu_collective;
using Message = anynpu_message;
using Span = anynpu_span;

struct DtypeInfo {
  std::string_view name;  // as PyTorch spells it
  size_t size;
};

inline constexpr auto kDtypes = std::to_array<DtypeInfo>({
    {"bool", 1},
    {"uint8", 1},
    {"int8", 1},
    {"uint16", 2},
    {"int16", 2},
    {"uint32", 4},
    {"int32", 4},
    {"uint64", 8},
    {"int64", 8},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
    {"float8_e4m3fn", 1},
    {"float8_e5m2", 1},
    {"float8_e4m3fnuz", 1},
    {"float8_e5m2fnuz", 1},
    {"float8_e8m0fnu", 1},
    {"float4_e2m1fn_x2", 1},
    {"complex32", 4},
    {"complex64", 8},
    {"complex128", 16},
});
inline constexpr auto kReduceOpNames = std::to_array<std::string_view>(
    {"SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM"});
inline constexpr auto kCollectiveNames =
    std::to_array<std::string_view>({"barrier", "broadcast", "all_reduce", "reduce", "all_gather",
                                     "reduce_scatter", "gather", "scatter", "all_to_all"});

constexpr std::string_view name_of(anynpu_dtype dtype) { return kDtypes.at(dtype).name; }
constexpr std::string_view name_of(anynpu_reduce_op op) { return kReduceOpNames.at(op); }
constexpr std::string_view name_of(anynpu_collective_kind kind) {
  return kCollectiveNames.at(kind);
}

constexpr size_t size_of(anynpu_dtype dtype) { return kDtypes.at(dtype).size; }
constexpr bool is_integral(anynpu_dtype dtype) { return dtype <= ANYNPU_INT64; }  // with bool
constexpr bool is_half(anynpu_dtype dtype) {
  return dtype == ANYNPU_FLOAT16 || dtype == ANYNPU_BFLOAT16;
}
// The types that matmul takes.
constexpr bool is_float(anynpu_dtype dtype) {
  return dtype >= ANYNPU_FLOAT16 && dtype <= ANYNPU_FLOAT64;
}

// Whether the reduction is defined at all.
constexpr bool is_reducible(anynpu_dtype dtype, anynpu_reduce_op op) {
  if (dtype > ANYNPU_FLOAT8_E5M2) return false;
  if (op == ANYNPU_BAND || op == ANYNPU_BOR || op == ANYNPU_BXOR) return is_integral(dtype);
  if (op == ANYNPU_PREMUL_SUM) return !is_integral(dtype);
  return op != ANYNPU_AVG || dtype != ANYNPU_BOOL;
}

constexpr bool reduces(anynpu_collective_kind kind) {
  return kind == ANYNPU_ALL_REDUCE || kind == ANYNPU_REDUCE || kind == ANYNPU_REDUCE_SCATTER;
}

inline constexpr size_t kHugePage = size_t{2} << 20;

constexpr int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }
constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

inline std::span<const int64_t> shape_of(const Tensor& t) {
  return {t.shape, static_cast<size_t>(t.dims)};
}
inline std::span<const int64_t> strides_of(const Tensor& t) {
  return {t.strides, static_cast<size_t>(t.dims)};
}

inline int64_t element_count(const Tensor& t) {
  int64_t count = 1;
  for (const int64_t extent : shape_of(t)) count *= extent;
  return count;
}

// Bytes from the first element to the end of the last, gaps included.
inline size_t extent_bytes(const Tensor& t) {
  if (element_count(t) == 0) return 0;
  int64_t last = 0;
  for (int d = 0; d < t.dims; ++d) last += (t.shape[d] - 1) * t.strides[d];
  return (last + 1) * size_of(t.dtype);
}

inline bool is_contiguous(const Tensor& t) {
  int64_t expected = 1;
  for (int d = t.dims - 1; d >= 0; --d) {
    if (t.shape[d] != 1 && t.strides[d] != expected) return element_count(t) == 0;
    expected *= t.shape[d];
  }
  return true;
}

inline Tensor contiguous_tensor(void* data, anynpu_dtype dtype, std::span<const int64_t> shape) {
  if (shape.size() > ANYNPU_MAX_DIMS) {
    fail(ANYNPU_INVALID_ARGUMENT, "a tensor has {} dims; expected at most {}", shape.size(),
         ANYNPU_MAX_DIMS);
  }
  Tensor t{.data = data, .dtype = dtype, .dims = static_cast<int32_t>(shape.size())};
  int64_t stride = 1;
  for (int d = t.dims - 1; d >= 0; --d) {
    t.shape[d] = shape[d];
    t.strides[d] = stride;
    stride *= std::max<int64_t>(shape[d], 1);
  }
  return t;
}
inline Tensor contiguous_tensor(void* data, anynpu_dtype dtype,
                                std::initializer_list<int64_t> shape) {
  return contiguous_tensor(data, dtype, std::span(shape.begin(), shape.size()));
}

// Swaps the last two dims.
inline Tensor transposed(Tensor t) {
  std::swap(t.shape[t.dims - 2], t.shape[t.dims - 1]);
  std::swap(t.strides[t.dims - 2], t.strides[t.dims - 1]);
  return t;
}

inline void* advance(void* data, anynpu_dtype dtype, int64_t elements) {
  return static_cast<std::byte*>(data) + (elements * static_cast<int64_t>(size_of(dtype)));
}

inline Tensor slice(Tensor t, int dim, int64_t start, int64_t length) {
  if (t.data != nullptr) t.data = advance(t.data, t.dtype, start * t.strides[dim]);
  t.shape[dim] = length;
  return t;
}

// Views `t` in a shape that it broadcasts to.
inline Tensor broadcast_to(const Tensor& t, std::span<const int64_t> shape) {
  Tensor view = contiguous_tensor(t.data, t.dtype, shape);
  for (int d = 0; d < view.dims; ++d) {
    const int source = d - (view.dims - t.dims);
    view.strides[d] = source >= 0 && t.shape[source] == shape[d] ? t.strides[source] : 0;
  }
  return view;
}

// As "float32[2, 3]".
inline std::string describe(const Tensor& t) {
  return std::format("{}[{}]", name_of(t.dtype), join(shape_of(t)));
}

// The op refers to the arrays, which must outlive it.
inline Op make_op(anynpu_op_kind kind, std::span<const Tensor> inputs,
                  std::span<const Tensor> outputs, anynpu_reduce_op reduce = ANYNPU_SUM,
                  std::span<const double> scalars = {}) {
  return {.kind = kind,
          .reduce = reduce,
          .inputs = inputs.data(),
          .input_count = inputs.size(),
          .outputs = outputs.data(),
          .output_count = outputs.size(),
          .scalars = scalars.data(),
          .scalar_count = scalars.size()};
}

inline std::span<const Tensor> inputs_of(const Op& op) { return {op.inputs, op.input_count}; }
inline std::span<const Tensor> outputs_of(const Op& op) { return {op.outputs, op.output_count}; }
inline std::span<const double> scalars_of(const Op& op) { return {op.scalars, op.scalar_count}; }

// For optional coefficients, which are 1 unless they are given.
inline double scalar_of(const Op& op, size_t index) {
  return index < op.scalar_count ? op.scalars[index] : 1;
}

// One of an op's inputs or outputs, or null if it is left out.
inline const Tensor* optional_slot(std::span<const Tensor> tensors, size_t index) {
  if (index >= tensors.size()) return nullptr;
  const Tensor& t = tensors[index];
  const bool is_placeholder = t.data == nullptr && t.dims == 1 && t.shape[0] == 0;
  return is_placeholder && index + 1 < tensors.size() ? nullptr : &t;
}

// The bias of any of the matmul ops, or null.
inline const Tensor* bias_of(const Op& op) {
  return optional_slot(inputs_of(op), op.kind == ANYNPU_OP_MX_MATMUL ? 4 : 2);
}

// Whether the op has nothing to write.
inline bool is_empty(const Op& op) {
  return std::ranges::all_of(outputs_of(op), [](const Tensor& t) { return element_count(t) == 0; });
}

}  // namespace anynpu
