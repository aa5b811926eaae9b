#include "sim_engine/tensor.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "sim_engine/control.h"

namespace sim {
namespace {

struct TypeInfo {
  std::string_view name;
  size_t bits;
};

constexpr auto kTypes = std::to_array<TypeInfo>({{"bool", 8},
                                                 {"uint8", 8},
                                                 {"int8", 8},
                                                 {"uint16", 16},
                                                 {"int16", 16},
                                                 {"uint32", 32},
                                                 {"int32", 32},
                                                 {"uint64", 64},
                                                 {"int64", 64},
                                                 {"float16", 16},
                                                 {"bfloat16", 16},
                                                 {"float32", 32},
                                                 {"float64", 64},
                                                 {"float8_e4m3", 8},
                                                 {"float8_e5m2", 8},
                                                 {"float8_e8m0", 8},
                                                 {"float4_e2m1", 4},
                                                 {"complex64", 64},
                                                 {"complex128", 128}});

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

// Rounds a float's mantissa to nearest even, dropping its last `dropped` bits.
float round_mantissa(float value, unsigned dropped) {
  if (std::isnan(value)) return std::numeric_limits<float>::quiet_NaN();
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t mask = (1U << dropped) - 1;
  return std::bit_cast<float>((bits + (mask >> 1U) + ((bits >> dropped) & 1U)) & ~mask);
}

double decode_small(Type type, unsigned code) {
  if (type == Type::kFloat8E8M0) return code == 255 ? kNaN : std::ldexp(1, int(code) - 127);
  const int exponent_bits = type == Type::kFloat8E4M3 ? 4 : type == Type::kFloat8E5M2 ? 5 : 2;
  const int mantissa_bits = (type == Type::kFloat4E2M1 ? 3 : 7) - exponent_bits;
  const double sign = (code >> (exponent_bits + mantissa_bits)) != 0 ? -1 : 1;
  const int exponent = int(code >> mantissa_bits) & ((1 << exponent_bits) - 1);
  const int mantissa = int(code) & ((1 << mantissa_bits) - 1);
  if (type == Type::kFloat8E4M3 && exponent == 15 && mantissa == 7) return kNaN;
  if (type == Type::kFloat8E5M2 && exponent == 31) return mantissa == 0 ? sign * INFINITY : kNaN;
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const int significand = exponent == 0 ? mantissa : mantissa + (1 << mantissa_bits);
  return sign * std::ldexp(significand, std::max(exponent, 1) - bias - mantissa_bits);
}

// Finite magnitudes grow with their codes, so the nearest is found by bisection.
unsigned encode_small(Type type, double value) {
  const bool is_scale = type == Type::kFloat8E8M0;
  if (std::isnan(value)) return type == Type::kFloat4E2M1 ? 0 : is_scale ? 255 : 127;
  unsigned low = 0;
  unsigned high = is_scale                    ? 254
                  : type == Type::kFloat8E4M3 ? 126
                  : type == Type::kFloat8E5M2 ? 123
                                              : 7;
  const double magnitude = std::min(std::abs(value), decode_small(type, high));
  while (high - low > 1) {
    const unsigned middle = (low + high) / 2;
    (decode_small(type, middle) <= magnitude ? low : high) = middle;
  }
  const double below = magnitude - decode_small(type, low);
  const double above = decode_small(type, high) - magnitude;
  const unsigned code = below < above || (below == above && low % 2 == 0) ? low : high;
  if (is_scale || !std::signbit(value)) return code;
  return code | (type == Type::kFloat4E2M1 ? 8U : 128U);
}

// Calls visit(index, offset) for each element, in row-major order.
template <typename Visit>
void for_each_element(const Tensor& tensor, const Visit& visit) {
  const int64_t count = count_of(tensor.shape);
  const int last = static_cast<int>(tensor.shape.size()) - 1;
  const int64_t row = last < 0 ? 1 : tensor.shape[last];
  const int64_t step = last < 0 ? 0 : tensor.strides[last];
  for (int64_t first = 0; first < count; first += row) {
    int64_t offset = 0;
    int64_t rest = first / row;
    for (int d = last - 1; d >= 0; --d) {
      offset += rest % tensor.shape[d] * tensor.strides[d];
      rest /= tensor.shape[d];
    }
    for (int64_t i = 0; i < row; ++i) visit(first + i, offset + (i * step));
  }
}

template <typename Stored, typename Value, typename Convert = std::identity>
std::vector<Value> load(const Tensor& tensor, const Convert& convert = {}) {
  std::vector<Value> values(count_of(tensor.shape));
  for_each_element(tensor, [&](int64_t index, int64_t offset) {
    Stored stored;
    std::memcpy(&stored, tensor.buffer.data + (offset * sizeof(Stored)), sizeof(Stored));
    values[index] = static_cast<Value>(convert(stored));  // NOLINT(bugprone-signed-char-misuse)
  });
  return values;
}

template <typename Stored, typename Value, typename Convert = std::identity>
void store(const std::vector<Value>& values, const Tensor& tensor, const Convert& convert = {}) {
  for_each_element(tensor, [&](int64_t index, int64_t offset) {
    const auto stored = static_cast<Stored>(convert(values[index]));
    std::memcpy(tensor.buffer.data + (offset * sizeof(Stored)), &stored, sizeof(Stored));
  });
}

template <typename Value>
std::vector<Value> read_integers(const Tensor& tensor) {
  switch (tensor.type) {
    case Type::kBool:
      return load<uint8_t, Value>(tensor, [](uint8_t byte) { return byte != 0; });
    case Type::kUInt8:
      return load<uint8_t, Value>(tensor);
    case Type::kInt8:
      return load<int8_t, Value>(tensor);
    case Type::kUInt16:
      return load<uint16_t, Value>(tensor);
    case Type::kInt16:
      return load<int16_t, Value>(tensor);
    case Type::kUInt32:
      return load<uint32_t, Value>(tensor);
    case Type::kInt32:
      return load<int32_t, Value>(tensor);
    case Type::kUInt64:
      return load<uint64_t, Value>(tensor);
    case Type::kInt64:
      return load<int64_t, Value>(tensor);
    default:
      refuse(Fault::kUnsupported, "no arithmetic on {}", name_of(tensor.type));
  }
}

// Keeps the low bytes of each value.
void write_integers(const std::vector<int64_t>& values, const Tensor& tensor) {
  if (tensor.type == Type::kBool) return store<bool>(values, tensor);
  switch (bytes_of(tensor.type)) {
    case 1:
      return store<uint8_t>(values, tensor);
    case 2:
      return store<uint16_t>(values, tensor);
    case 4:
      return store<uint32_t>(values, tensor);
    default:
      return store<uint64_t>(values, tensor);
  }
}

template <typename Stored>
void move_bits(const Tensor& from, const Tensor& to) {
  store<Stored>(load<Stored, Stored>(from), to);
}

template <typename T>
T apply(Reduce op, T a, T b) {
  switch (op) {
    case Reduce::kSum:
      return a + b;
    case Reduce::kProduct:
      return a * b;
    case Reduce::kMax:
      return std::max(a, b);
    default:
      return std::min(a, b);
  }
}

void integer_binary(const Binary& how, const Tensor& a, const Tensor& b, const Tensor& out) {
  auto values = read_integers<int64_t>(a);
  const auto others = read_integers<int64_t>(b);
  const bool compares = how.op == Reduce::kMax || how.op == Reduce::kMin;
  for (size_t i = 0; i < values.size(); ++i) {
    const uint64_t x = uint64_t(values[i]) * uint64_t(int64_t(how.alpha));
    const uint64_t y = uint64_t(others[i]) * uint64_t(int64_t(how.beta));
    values[i] = compares && out.type != Type::kUInt64 ? apply<int64_t>(how.op, x, y)
                                                      : int64_t(apply(how.op, x, y));
  }
  write_integers(values, out);
}

Dims with_matrix(Dims shape, int64_t rows, int64_t columns) {
  shape.end()[-2] = rows;
  shape.back() = columns;
  return shape;
}

}  // namespace

std::string_view name_of(Type type) { return kTypes.at(static_cast<size_t>(type)).name; }

size_t bytes_of(Type type, size_t count) {
  require(count < (size_t{1} << 56U), "a count is absurdly large");
  return ((kTypes.at(static_cast<size_t>(type)).bits * count) + 7) / 8;
}

int64_t count_of(const Dims& shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) count *= extent;
  return count;
}

Dims contiguous_strides(const Dims& shape) {
  Dims strides(shape.size(), 1);
  for (size_t d = shape.size(); d > 1; --d) strides[d - 2] = strides[d - 1] * shape[d - 1];
  return strides;
}

Dims broadcast_shape(const Dims& a, const Dims& b) {
  Dims shape = a.size() >= b.size() ? a : b;
  const Dims& shorter = a.size() >= b.size() ? b : a;
  auto extent = shape.end() - std::ssize(shorter);
  for (const int64_t other : shorter) {
    require(*extent == other || *extent == 1 || other == 1, "the shapes do not broadcast");
    if (*extent == 1) *extent = other;
    ++extent;
  }
  return shape;
}

Tensor Tensor::on_device(const void* address, Type type, const Dims& shape, Dims strides) {
  if (strides.empty()) strides = contiguous_strides(shape);
  require(strides.size() == shape.size(), "a tensor needs one stride for each dim");
  int64_t extent = 1;
  for (size_t d = 0; d < shape.size(); ++d) {
    require(shape[d] >= 0 && strides[d] >= 0, "a dim or stride is negative");
    extent += (shape[d] - 1) * strides[d];
  }
  require(reinterpret_cast<uintptr_t>(address) % std::min<size_t>(bytes_of(type), 8) == 0,
          "a tensor is not aligned to its elements");
  return {.buffer = device_buffer(address, count_of(shape) == 0 ? 0 : bytes_of(type, extent)),
          .type = type,
          .shape = shape,
          .strides = std::move(strides)};
}

Tensor Tensor::scratch(Type type, const Dims& shape) {
  return {.buffer = scratch_buffer(bytes_of(type, count_of(shape))),
          .type = type,
          .shape = shape,
          .strides = contiguous_strides(shape)};
}

Tensor Tensor::transposed() const {
  Tensor view = *this;
  std::swap(view.shape.end()[-2], view.shape.back());
  std::swap(view.strides.end()[-2], view.strides.back());
  return view;
}

Tensor Tensor::broadcast_to(const Dims& to) const {
  require(broadcast_shape(shape, to) == to, "an input does not broadcast to the output");
  Tensor view{.buffer = buffer, .type = type, .shape = to, .strides = Dims(to.size(), 0)};
  for (size_t d = 0; d < shape.size(); ++d) {
    if (shape[d] != 1) view.strides[to.size() - shape.size() + d] = strides[d];
  }
  return view;
}

std::vector<double> read(const Tensor& tensor) {
  switch (tensor.type) {
    case Type::kFloat16:
      return load<_Float16, double>(tensor);
    case Type::kBFloat16:
      return load<uint16_t, double>(
          tensor, [](uint32_t bits) { return std::bit_cast<float>(bits << 16U); });
    case Type::kFloat32:
      return load<float, double>(tensor);
    case Type::kFloat64:
      return load<double, double>(tensor);
    case Type::kFloat8E4M3:
    case Type::kFloat8E5M2:
    case Type::kFloat8E8M0:
      return load<uint8_t, double>(tensor,
                                   [&](uint8_t code) { return decode_small(tensor.type, code); });
    case Type::kFloat4E2M1: {
      std::vector<double> values(count_of(tensor.shape));
      for_each_element(tensor, [&](int64_t index, int64_t offset) {
        const std::byte code = (tensor.buffer.data[offset / 2] >> (offset % 2 * 4)) & std::byte{15};
        values[index] = decode_small(tensor.type, std::to_integer<unsigned>(code));
      });
      return values;
    }
    default:
      return read_integers<double>(tensor);
  }
}

void write(const std::vector<double>& values, const Tensor& tensor) {
  const auto encode = [&](double value) { return encode_small(tensor.type, float(value)); };
  switch (tensor.type) {
    case Type::kBool:
      return store<bool>(values, tensor);
    case Type::kFloat16:
      return store<_Float16>(values, tensor, [](double value) { return float(value); });
    case Type::kBFloat16:
      return store<uint16_t>(values, tensor, [](double value) {
        return std::bit_cast<uint32_t>(round_mantissa(float(value), 16)) >> 16U;
      });
    case Type::kFloat32:
      return store<float>(values, tensor);
    case Type::kFloat64:
      return store<double>(values, tensor);
    case Type::kFloat8E4M3:
    case Type::kFloat8E5M2:
    case Type::kFloat8E8M0:
      return store<uint8_t>(values, tensor, encode);
    case Type::kFloat4E2M1:
      return for_each_element(tensor, [&](int64_t index, int64_t offset) {
        std::byte& byte = tensor.buffer.data[offset / 2];
        const int64_t shift = offset % 2 * 4;
        byte = (byte & ~(std::byte{15} << shift)) | (std::byte(encode(values[index])) << shift);
      });
    default:
      require(is_integer(tensor.type), "no arithmetic on complex types", Fault::kUnsupported);
      std::vector<int64_t> integers(values.size());
      std::ranges::transform(values, integers.begin(), [](double value) {
        return std::abs(value) < 0x1p63 ? int64_t(value) : std::numeric_limits<int64_t>::min();
      });
      return write_integers(integers, tensor);
  }
}

double decode(Type type, const void* value) {
  return read({.buffer = host_buffer(value, bytes_of(type)), .type = type})[0];
}

void copy(const Tensor& from, const Tensor& to) {
  const Tensor source = from.broadcast_to(to.shape);
  if (from.type != to.type || to.type == Type::kFloat4E2M1) {
    if (!is_integer(from.type) || !is_integer(to.type)) return write(read(source), to);
    return write_integers(read_integers<int64_t>(source), to);
  }
  switch (bytes_of(to.type)) {
    case 1:
      return move_bits<uint8_t>(source, to);
    case 2:
      return move_bits<uint16_t>(source, to);
    case 4:
      return move_bits<uint32_t>(source, to);
    case 8:
      return move_bits<uint64_t>(source, to);
    default:
      return move_bits<std::array<uint64_t, 2>>(source, to);
  }
}

void binary(const Binary& how, const Tensor& a, const Tensor& b, const Tensor& out) {
  if (is_integer(a.type) && is_integer(b.type) && is_integer(out.type)) {
    return integer_binary(how, a.broadcast_to(out.shape), b.broadcast_to(out.shape), out);
  }
  auto values = read(a.broadcast_to(out.shape));
  const auto others = read(b.broadcast_to(out.shape));
  const bool compares = how.op == Reduce::kMax || how.op == Reduce::kMin;
  const auto scaled = [&](double factor, double value) {
    return out.type == Type::kFloat64 ? factor * value : double(float(factor * value));
  };
  for (size_t i = 0; i < values.size(); ++i) {
    const double x = scaled(how.alpha, values[i]);
    const double y = scaled(how.beta, others[i]);
    if (compares && std::isunordered(x, y)) {
      values[i] = how.propagate_nan ? kNaN : std::fmax(x, y);
    } else {
      values[i] = apply(how.op, x, y);
    }
  }
  write(values, out);
}

void matmul(const Matmul& how, const Tensor& a, const Tensor& b, const Tensor& out) {
  const int64_t m = out.shape.end()[-2];
  const int64_t n = out.shape.back();
  const int64_t k = a.shape.back();
  auto left = read(a.broadcast_to(with_matrix(out.shape, m, k)));
  auto right = read(b.broadcast_to(with_matrix(out.shape, k, n)));
  if (how.ten_bit_inputs) {
    for (double& value : left) value = round_mantissa(float(value), 13);
    for (double& value : right) value = round_mantissa(float(value), 13);
  }
  std::vector<double> product(count_of(out.shape));
  for (int64_t row = 0; row * n < std::ssize(product); ++row) {
    double* sums = &product[row * n];
    for (int64_t p = 0; p < k; ++p) {
      const double factor = left[(row * k) + p];
      const double* terms = &right[((row / m * k) + p) * n];
#pragma omp simd
      for (int64_t j = 0; j < n; ++j) sums[j] += factor * terms[j];
    }
  }
  for (double& value : product) value *= how.alpha;
  if (how.addend && how.beta != 0) {
    const auto addend = read(how.addend->broadcast_to(out.shape));
    for (size_t i = 0; i < product.size(); ++i) product[i] += how.beta * addend[i];
  }
  write(product, out);
}

double matmul_flops(const Tensor& a, const Tensor& out) {
  return 2.0 * double(count_of(out.shape)) * double(a.shape.back());
}

}  // namespace sim
