#include "anynpu/reference.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "ops/rules.h"

namespace anynpu::reference {
namespace {

static_assert(std::numeric_limits<Number>::digits >= 64);
constexpr Number kNan = std::numeric_limits<Number>::quiet_NaN();

struct FloatFormat {
  enum Specials : uint8_t { kIeee, kOneNan, kNone };

  int exponent_bits;
  int mantissa_bits;
  Specials specials = kIeee;

  [[nodiscard]] int min_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
  [[nodiscard]] uint64_t sign() const { return uint64_t{1} << (exponent_bits + mantissa_bits); }
  [[nodiscard]] uint64_t one() const { return uint64_t{1} << mantissa_bits; }
  [[nodiscard]] uint64_t infinity() const { return sign() - one(); }
};

constexpr FloatFormat kFp4{2, 1, FloatFormat::kNone};

FloatFormat format_of(anynpu_dtype dtype) {
  switch (dtype) {
    case ANYNPU_FLOAT16:
      return {5, 10};
    case ANYNPU_BFLOAT16:
      return {8, 7};
    case ANYNPU_FLOAT32:
      return {8, 23};
    case ANYNPU_FLOAT64:
      return {11, 52};
    case ANYNPU_FLOAT8_E4M3FN:
      return {4, 3, FloatFormat::kOneNan};
    case ANYNPU_FLOAT8_E5M2:
      return {5, 2};
    default:
      fail(ANYNPU_INTERNAL, "no reference for {}", name_of(dtype));
  }
}

bool counts_as_integer(anynpu_dtype dtype) {
  return is_integral(dtype) || dtype == ANYNPU_FLOAT8_E8M0 || dtype == ANYNPU_FLOAT4_E2M1_X2;
}

bool is_signed_integer(anynpu_dtype dtype) {
  return dtype == ANYNPU_INT8 || dtype == ANYNPU_INT16 || dtype == ANYNPU_INT32 ||
         dtype == ANYNPU_INT64;
}

uint64_t integer_bits(Number value) {
  return value < 0 ? static_cast<uint64_t>(static_cast<int64_t>(value))
                   : static_cast<uint64_t>(value);
}

// Formats without infinity saturate.
uint64_t float_bits(Number value, const FloatFormat& format) {
  if (std::isnan(value)) return format.sign() - 1;
  const uint64_t largest = format.specials == FloatFormat::kIeee     ? format.infinity()
                           : format.specials == FloatFormat::kOneNan ? format.sign() - 2
                                                                     : format.sign() - 1;
  const uint64_t sign = std::signbit(value) ? format.sign() : 0;
  if (std::isinf(value)) return sign | largest;
  const int exponent = std::max(std::ilogb(value), format.min_exponent());
  const auto mantissa = static_cast<uint64_t>(
      std::rint(std::scalbn(std::abs(value), format.mantissa_bits - exponent)));
  return sign | std::min(((exponent - format.min_exponent()) * format.one()) + mantissa, largest);
}

Number float_value(uint64_t bits, const FloatFormat& format) {
  const uint64_t magnitude = bits & (format.sign() - 1);
  const Number sign = (bits & format.sign()) != 0 ? -1 : 1;
  if (format.specials == FloatFormat::kOneNan && magnitude == format.sign() - 1) return kNan;
  if (format.specials == FloatFormat::kIeee && magnitude >= format.infinity()) {
    return magnitude == format.infinity() ? sign * std::numeric_limits<Number>::infinity() : kNan;
  }
  const auto steps = static_cast<int>(std::max<uint64_t>(magnitude / format.one(), 1) - 1);
  return sign * std::scalbn(static_cast<Number>(magnitude - (steps * format.one())),
                            steps + format.min_exponent() - format.mantissa_bits);
}

Number combine(Number a, Number b, anynpu_dtype dtype, anynpu_reduce_op op) {
  const auto from_bits = [](uint64_t bits) {
    return static_cast<Number>(static_cast<int64_t>(bits));
  };
  switch (op) {
    case ANYNPU_PRODUCT:
      return a * b;
    case ANYNPU_MIN:
      return std::isnan(b) ? b : std::min(a, b);
    case ANYNPU_MAX:
      return std::isnan(b) ? b : std::max(a, b);
    case ANYNPU_BAND:
      return from_bits(integer_bits(a) & integer_bits(b));
    case ANYNPU_BOR:
      return from_bits(integer_bits(a) | integer_bits(b));
    case ANYNPU_BXOR:
      return from_bits(integer_bits(a) ^ integer_bits(b));
    default:
      return dtype == ANYNPU_BOOL ? std::max(a, b) : a + b;
  }
}

std::byte* address_of(const Tensor& tensor, int64_t index) {
  int64_t offset = 0;
  for (int d = tensor.dims - 1; d >= 0; index /= tensor.shape[d--]) {
    offset += index % tensor.shape[d] * tensor.strides[d];
  }
  return static_cast<std::byte*>(advance(tensor.data, tensor.dtype, offset));
}

}  // namespace

void encode(Number value, anynpu_dtype dtype, std::byte* to) {
  const uint64_t bits = dtype == ANYNPU_BOOL       ? uint64_t{value != 0}
                        : counts_as_integer(dtype) ? integer_bits(value)
                                                   : float_bits(value, format_of(dtype));
  std::memcpy(to, &bits, size_of(dtype));
}

Number decode(const std::byte* from, anynpu_dtype dtype) {
  uint64_t bits = 0;
  std::memcpy(&bits, from, size_of(dtype));
  if (!counts_as_integer(dtype)) return float_value(bits, format_of(dtype));
  if (!is_signed_integer(dtype)) return static_cast<Number>(bits);
  const size_t unused = 64 - (8 * size_of(dtype));
  return static_cast<Number>(static_cast<int64_t>(bits << unused) >> unused);
}

Number rounded(Number value, anynpu_dtype dtype) {
  std::array<std::byte, 8> bytes{};
  encode(value, dtype, bytes.data());
  return decode(bytes.data(), dtype);
}

int encode_fp4(Number value) { return static_cast<int>(float_bits(value, kFp4)); }
Number decode_fp4(int nibble) { return float_value(nibble, kFp4); }

Number epsilon(anynpu_dtype dtype) {
  return is_integral(dtype) ? 0 : std::scalbn(Number{1}, -format_of(dtype).mantissa_bits);
}

Values read(const Tensor& tensor) {
  Values values(element_count(tensor));
  for (int64_t i = 0; Number& value : values) value = decode(address_of(tensor, i++), tensor.dtype);
  return values;
}

void write(const Tensor& tensor, const Values& values) {
  for (int64_t i = 0; i < element_count(tensor); ++i) {
    encode(values.at(i), tensor.dtype, address_of(tensor, i));
  }
}

bool Expected::allows(size_t index, Number got) const {
  const Number want = values.at(index);
  if (got == want) return !signed_zeros || std::signbit(got) == std::signbit(want);
  if (std::isnan(want)) return std::isnan(got);
  return !slack.empty() && std::isfinite(want) && std::abs(got - want) <= slack[index];
}

std::vector<Expected> outputs_for(const Op& op, std::span<const Values> inputs) {
  return row_of(op.kind).rules->compute(op, inputs);
}

Values fold(std::span<const Values> inputs, anynpu_dtype dtype, anynpu_reduce_op op,
            std::span<const double> weights) {
  Values result(inputs[0].size());
  for (size_t i = 0; i < result.size(); ++i) {
    for (size_t input = 0; input < inputs.size(); ++input) {
      const Number term = inputs[input][i] * (weights.empty() ? 1 : weights[input]);
      result[i] = input == 0 ? term : combine(result[i], term, dtype, op);
    }
    if (op == ANYNPU_AVG) result[i] /= static_cast<Number>(inputs.size());
    if (is_integral(dtype)) result[i] = std::trunc(result[i]);
  }
  return result;
}

Expected within_rounding(Values values, anynpu_dtype dtype, Number steps) {
  Expected expected{.values = std::move(values)};
  const Number relative = steps * epsilon(dtype);
  for (const Number value : expected.values) expected.slack.push_back(relative * std::abs(value));
  return expected;
}

Expected product(const Values& x, const Values& w, int64_t m, int64_t k, int64_t n,
                 anynpu_dtype dtype) {
  // Tight enough to catch TF32 and accumulation in a half type.
  const Number relative = 32 * epsilon(dtype == ANYNPU_FLOAT64 ? dtype : ANYNPU_FLOAT32);
  Expected result{Values(m * n), Values(m * n)};
  for (int64_t i = 0; i < m * n; ++i) {
    Number sum = 0;
    Number magnitude = 0;
    for (int64_t j = 0; j < k; ++j) {
      const Number term = x[(i / n * k) + j] * w[(j * n) + (i % n)];
      sum += term;
      magnitude += std::abs(term);
    }
    result.values[i] = sum;
    result.slack[i] = relative * magnitude;
  }
  return result;
}

void accumulate(Expected& total, const Expected& term, Number factor, anynpu_dtype dtype) {
  const Number relative = epsilon(dtype);
  const Number subnormal = dtype == ANYNPU_FLOAT16 ? 0x1p-24L : 0;
  for (size_t i = 0; i < total.values.size(); ++i) {
    const size_t j = i % term.values.size();
    const Number added = factor * term.values[j];
    total.values[i] += added;
    total.slack[i] += (relative * (std::abs(added) + std::abs(total.values[i]))) + subnormal +
                      (term.slack.empty() ? 0 : std::abs(factor) * term.slack[j]);
  }
}

}  // namespace anynpu::reference
