// Reference arithmetic on strided tensors. Call it from queued work; check shapes before queueing.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "sim_engine/memory.h"

namespace sim {

enum class Type {
  kBool,
  kUInt8,
  kInt8,
  kUInt16,
  kInt16,
  kUInt32,
  kInt32,
  kUInt64,
  kInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kFloat8E4M3,
  kFloat8E5M2,
  kFloat8E8M0,
  kFloat4E2M1,  // shapes and strides count nibbles; the even index is the low one
  kComplex64,   // the complex types can only be copied
  kComplex128,
};

std::string_view name_of(Type type);
size_t bytes_of(Type type, size_t count = 1);
inline bool is_integer(Type type) { return type <= Type::kInt64; }  // with bool
inline bool is_half(Type type) { return type == Type::kFloat16 || type == Type::kBFloat16; }

using Dims = std::vector<int64_t>;

int64_t count_of(const Dims& shape);
Dims contiguous_strides(const Dims& shape);
// Refuses shapes that do not broadcast against each other.
Dims broadcast_shape(const Dims& a, const Dims& b);

struct Tensor {
  Buffer buffer;  // from the first element to the last
  Type type;
  Dims shape;
  Dims strides;

  // Checks bounds and alignment. No strides means contiguous.
  static Tensor on_device(const void* address, Type type, const Dims& shape, Dims strides = {});
  static Tensor scratch(Type type, const Dims& shape);

  [[nodiscard]] Tensor transposed() const;  // swaps the last two dims
  [[nodiscard]] Tensor broadcast_to(const Dims& to) const;
};

// Values in row-major order. Writing rounds to nearest even; 8-bit and 4-bit floats saturate, and
// integers truncate. Types narrower than float32 are reached through float32, as on hardware.
std::vector<double> read(const Tensor& tensor);
void write(const std::vector<double>& values, const Tensor& tensor);
double decode(Type type, const void* value);  // one value in host memory

// Broadcasts and converts. Exact for equal types and between integers.
void copy(const Tensor& from, const Tensor& to);

enum class Reduce { kSum, kProduct, kMax, kMin };

struct Binary {
  Reduce op;
  double alpha = 1;
  double beta = 1;
  bool propagate_nan = true;
};

// out = op(alpha * a, beta * b), with broadcasting. Integers are exact and wrap around.
void binary(const Binary& how, const Tensor& a, const Tensor& b, const Tensor& out);

struct Matmul {
  double alpha = 1;
  double beta = 1;
  std::optional<Tensor> addend;  // broadcast to the output, which it may alias
  bool ten_bit_inputs = false;   // rounds the mantissas of a and b, as TF32 and HF32 do
};

// out = alpha * a @ b + beta * addend. All have at least two dims; leading ones broadcast.
void matmul(const Matmul& how, const Tensor& a, const Tensor& b, const Tensor& out);
double matmul_flops(const Tensor& a, const Tensor& out);  // for Cost

}  // namespace sim
