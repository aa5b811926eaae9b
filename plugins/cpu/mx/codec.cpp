#include "plugins/cpu/mx/codec.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "plugins/cpu/simd/targets.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "plugins/cpu/mx/codec.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include "plugins/cpu/simd/reduce_formats-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace anynpu::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::CappedTag<float, 16> kFloats;
constexpr hn::RebindToSigned<decltype(kFloats)> kInts;
constexpr hn::RebindToUnsigned<decltype(kFloats)> kWords;
constexpr hn::Repartition<uint16_t, decltype(kFloats)> kHalves;
constexpr int kLanes = hn::MaxLanes(kFloats);
using Floats = hn::Vec<decltype(kFloats)>;
using Ints = hn::Vec<decltype(kInts)>;
using Halves = hn::Vec<decltype(kHalves)>;

constexpr int32_t kInfinityBits = 0x7F800000;

float power_of_two(int exponent) { return std::bit_cast<float>((exponent + 127) << 23); }

// Each format reads and writes two vectors of values at a time. It is read by moving its fields
// into a float16, which leaves every value 2^kShortfall times too small.
struct E2M1 {
  static constexpr int kBits = 4;
  static constexpr int kMantissa = 1;
  static constexpr int kMinExponent = 0;
  static constexpr int kMaxExponent = 2;
  static constexpr float kLargest = 6;
  static constexpr int kShortfall = 14;

  static HWY_INLINE Halves load(const uint8_t* from) {
    const auto pairs =
        hn::PromoteTo(kWords, hn::LoadU(hn::Rebind<uint8_t, decltype(kWords)>(), from));
    const hn::RebindToSigned<decltype(kHalves)> d;
    const auto top = hn::BitCast(d, hn::Or(hn::ShiftLeft<12>(pairs), hn::ShiftLeft<24>(pairs)));
    return hn::And(hn::BitCast(kHalves, hn::ShiftRight<3>(top)), hn::Set(kHalves, 0x8E00));
  }
  static HWY_INLINE void store(Halves codes, uint8_t* to) {
    const auto pairs = hn::BitCast(kWords, codes);
    const hn::Rebind<uint8_t, decltype(kWords)> d;
    hn::StoreU(hn::TruncateTo(d, hn::Or(pairs, hn::ShiftRight<12>(pairs))), d, to);
  }
};

struct E4M3 {
  static constexpr int kBits = 8;
  static constexpr int kMantissa = 3;
  static constexpr int kMinExponent = -6;
  static constexpr int kMaxExponent = 8;
  static constexpr float kLargest = 448;
  static constexpr int kShortfall = 8;

  static HWY_INLINE Halves load(const uint8_t* from) {
    const hn::RebindToSigned<decltype(kHalves)> d;
    const auto codes = hn::PromoteTo(
        d, hn::LoadU(hn::Rebind<int8_t, decltype(d)>(), reinterpret_cast<const int8_t*>(from)));
    const auto bits = hn::BitCast(kHalves, hn::ShiftLeft<7>(codes));
    // Bit 14 is a copy of the sign. Adding 1 to the code flips it just for NaN, which needs it set.
    const auto next = hn::Add(bits, hn::Set(kHalves, 0x80));
    return hn::Xor(bits, hn::And(next, hn::Set(kHalves, 0x4000)));
  }
  static HWY_INLINE void store(Halves codes, uint8_t* to) {
    const hn::Rebind<uint8_t, decltype(kHalves)> d;
    hn::StoreU(hn::TruncateTo(d, codes), d, to);
  }
};

// Saturates, and rounds ties to even.
template <typename Format>
HWY_INLINE Halves round_to_code(Floats value) {
  constexpr int kDropped = 23 - Format::kMantissa;
  constexpr int32_t kSmallestNormal = (127 + Format::kMinExponent) << 23;
  const auto magnitude = hn::Min(hn::Abs(value), hn::Set(kFloats, Format::kLargest));
  const auto exponent =
      hn::Max(hn::And(hn::BitCast(kInts, magnitude), hn::Set(kInts, kInfinityBits)),
              hn::Set(kInts, kSmallestNormal));
  // Adding this leaves the rounded significand in the low bits.
  const auto shifter = hn::Add(exponent, hn::Set(kInts, kDropped << 23));
  const auto significand = hn::BitCast(kInts, hn::Add(magnitude, hn::BitCast(kFloats, shifter)));
  const auto field = hn::ShiftRight<kDropped>(hn::Sub(exponent, hn::Set(kInts, kSmallestNormal)));
  const auto sign = hn::BroadcastSignBit(hn::BitCast(kInts, value));
  // Only each lane's low half is used.
  return hn::BitCast(kHalves, hn::OrAnd(hn::Add(significand, field), sign,
                                        hn::Set(kInts, 1 << (Format::kBits - 1))));
}

template <typename Format>
void encode(const float* values, Blocks to, int64_t count) {
  constexpr int64_t kBytes = kBlockValues * Format::kBits / 8;
  for (int64_t block = 0; block < count; ++block, values += kBlockValues, to.data += kBytes) {
    // As integers, magnitudes keep their order and NaN is the largest.
    Ints peaks = hn::Zero(kInts);
#pragma GCC unroll 8
    for (int i = 0; i < kBlockValues; i += kLanes) {
      peaks = hn::Max(peaks, hn::BitCast(kInts, hn::Abs(hn::LoadU(kFloats, values + i))));
    }
    const int32_t peak = hn::ReduceMax(kInts, peaks);
    if (HWY_UNLIKELY(peak > kInfinityBits)) {
      to.scales[block] = kNanScale;
      std::fill_n(to.data, kBytes, 0);
      continue;
    }
    const int scale = std::max((peak >> 23) - Format::kMaxExponent, 0);
    to.scales[block] = scale;
    const auto inverse = hn::Set(kFloats, power_of_two(kScaleBias - scale));
#pragma GCC unroll 4
    for (int i = 0; i < kBlockValues; i += 2 * kLanes) {
      const auto low = round_to_code<Format>(hn::Mul(hn::LoadU(kFloats, values + i), inverse));
      const auto high =
          round_to_code<Format>(hn::Mul(hn::LoadU(kFloats, values + i + kLanes), inverse));
      Format::store(hn::ConcatEven(kHalves, high, low), to.data + (i * Format::kBits / 8));
    }
  }
}

HWY_INLINE Floats widen(hn::Vec<hn::Half<decltype(kHalves)>> halves) {
  alignas(64) formats::Float16::Stored stored[kLanes];
  hn::Store(halves, hn::Half<decltype(kHalves)>(), reinterpret_cast<uint16_t*>(stored));
  return formats::Float16::load(kFloats, stored);
}

// Calls sink(low, high, block, index of the first value) with values that are not yet scaled.
template <typename Format, typename Sink>
HWY_INLINE void decode(const uint8_t* data, int64_t count, const Sink& sink) {
  const hn::Half<decltype(kHalves)> half;
  for (int64_t block = 0; block < count; ++block) {
#pragma GCC unroll 4
    for (int i = 0; i < kBlockValues; i += 2 * kLanes) {
      const int64_t at = (block * kBlockValues) + i;
      const Halves halves = Format::load(data + (at / (8 / Format::kBits)));
      sink(widen(hn::LowerHalf(half, halves)), widen(hn::UpperHalf(half, halves)), block, at);
    }
  }
}

template <typename Format>
void decode_float(Blocks from, float* values, int64_t count) {
  const auto shortfall = hn::Set(kFloats, power_of_two(Format::kShortfall));
  decode<Format>(
      from.data, count, [&](Floats low, Floats high, int64_t block, int64_t at) HWY_ATTR {
        const int byte = from.scales[block];
        // 2^-127 is subnormal, and the same extra bit makes infinity NaN.
        const int32_t bits = (byte << 23) | (byte == 0 || byte == kNanScale ? 1 << 22 : 0);
        const auto scale = hn::Set(kFloats, std::bit_cast<float>(bits));
        hn::StoreU(hn::Mul(hn::Mul(low, shortfall), scale), kFloats, values + at);
        hn::StoreU(hn::Mul(hn::Mul(high, shortfall), scale), kFloats, values + at + kLanes);
      });
}

template <typename Format>
void decode_double(Blocks from, double* values, int64_t count) {
  const hn::Repartition<double, decltype(kFloats)> d;
  decode<Format>(
      from.data, count, [&](Floats low, Floats high, int64_t block, int64_t at) HWY_ATTR {
        const int64_t exponent = from.scales[block] - kScaleBias + Format::kShortfall;
        const auto scale = hn::Set(d, from.scales[block] == kNanScale
                                          ? std::numeric_limits<double>::quiet_NaN()
                                          : std::bit_cast<double>((exponent + 1023) << 52));
        for (const Floats part : {low, high}) {
          hn::StoreU(hn::Mul(hn::PromoteLowerTo(d, part), scale), d, values + at);
          hn::StoreU(hn::Mul(hn::PromoteUpperTo(d, part), scale), d, values + at + (kLanes / 2));
          at += kLanes;
        }
      });
}

template <typename Format>
void decode_bfloat16(Blocks from, int origin, uint16_t* values, int64_t count, int64_t ahead) {
  decode<Format>(
      from.data, count, [&](Floats low, Floats high, int64_t block, int64_t at) HWY_ATTR {
        __builtin_prefetch(from.data + ((block + ahead) * kBlockValues * Format::kBits / 8));
        const int exponent = std::max(from.scales[block] - origin, kLowestExponent);
        const auto scale = hn::Set(kFloats, power_of_two(exponent + Format::kShortfall));
        hn::StoreU(hn::ConcatOdd(kHalves, hn::BitCast(kHalves, hn::Mul(high, scale)),
                                 hn::BitCast(kHalves, hn::Mul(low, scale))),
                   kHalves, values + at);
      });
}

void encode_any(const float* values, const Blocks& to, int64_t count) {
  (to.is_fp4 ? encode<E2M1> : encode<E4M3>)(values, to, count);
}

void decode_float_any(const Blocks& from, float* values, int64_t count) {
  (from.is_fp4 ? decode_float<E2M1> : decode_float<E4M3>)(from, values, count);
}

void decode_double_any(const Blocks& from, double* values, int64_t count) {
  (from.is_fp4 ? decode_double<E2M1> : decode_double<E4M3>)(from, values, count);
}

void decode_bfloat16_any(const Blocks& from, int origin, uint16_t* values, int64_t count,
                         int64_t ahead) {
  (from.is_fp4 ? decode_bfloat16<E2M1> : decode_bfloat16<E4M3>)(from, origin, values, count, ahead);
}

ByteRange find_range(const uint8_t* bytes, int64_t count) {
  uint8_t lowest = UINT8_MAX;
  uint8_t highest = 0;
#pragma omp simd reduction(min : lowest) reduction(max : highest)
  for (int64_t i = 0; i < count; ++i) {
    lowest = bytes[i] < lowest ? bytes[i] : lowest;
    highest = bytes[i] > highest ? bytes[i] : highest;
  }
  return {lowest, highest};
}

// store(low, high, to) writes two vectors as values of type T.
template <typename T, typename Store>
void finish_as(RowSums row, void* y, int64_t count, const Store& store) {
  const auto value = [&](int64_t j) HWY_ATTR {
    const auto exponent =
        hn::Add(hn::Set(kFloats, row.row_exponent), hn::LoadU(kFloats, row.col_exponents + j));
    return hn::Add(hn::MulByFloorPow2(hn::LoadU(kFloats, row.sums + j), exponent),
                   hn::LoadU(kFloats, row.bias + j));
  };
  T last[2 * kLanes];
  const int64_t whole = count - (count % (2 * kLanes));
  for (int64_t j = 0; j < count; j += 2 * kLanes) {
    store(value(j), value(j + kLanes), j < whole ? static_cast<T*>(y) + j : last);
  }
  std::copy_n(last, count - whole, static_cast<T*>(y) + whole);
}

template <typename Format>
void finish_in_halves(const RowSums& row, void* y, int64_t count) {
  using T = Format::Stored;
  finish_as<T>(row, y, count, [](Floats low, Floats high, T* to) HWY_ATTR {
    Format::store(kFloats, low, to);
    Format::store(kFloats, high, to + kLanes);
  });
}

void finish_any(const RowSums& row, void* y, anynpu_dtype dtype, int64_t count) {
  if (dtype == ANYNPU_FLOAT32) return finish_in_halves<formats::Plain<float>>(row, y, count);
  if (dtype == ANYNPU_FLOAT16) return finish_in_halves<formats::Float16>(row, y, count);
  finish_as<uint16_t>(row, y, count, [](Floats low, Floats high, uint16_t* to) HWY_ATTR {
    hn::StoreU(formats::BFloat16::pack(kFloats, low, high), kHalves, to);
  });
}

}  // namespace
}  // namespace anynpu::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anynpu::cpu {

HWY_EXPORT(encode_any);
HWY_EXPORT(decode_float_any);
HWY_EXPORT(decode_double_any);
HWY_EXPORT(decode_bfloat16_any);
HWY_EXPORT(find_range);
HWY_EXPORT(finish_any);

void encode_blocks(const float* values, const Blocks& to, int64_t count) {
  HWY_DYNAMIC_DISPATCH(encode_any)(values, to, count);
}

void decode_blocks(const Blocks& from, float* values, int64_t count) {
  HWY_DYNAMIC_DISPATCH(decode_float_any)(from, values, count);
}

void decode_blocks(const Blocks& from, double* values, int64_t count) {
  HWY_DYNAMIC_DISPATCH(decode_double_any)(from, values, count);
}

void decode_relative(const Blocks& from, int origin, uint16_t* values, int64_t count,
                     int64_t ahead) {
  HWY_DYNAMIC_DISPATCH(decode_bfloat16_any)(from, origin, values, count, ahead);
}

ByteRange range_of(const uint8_t* bytes, int64_t count) {
  return HWY_DYNAMIC_DISPATCH(find_range)(bytes, count);
}

void finish_row(const RowSums& row, void* y, anynpu_dtype dtype, int64_t count) {
  HWY_DYNAMIC_DISPATCH(finish_any)(row, y, dtype, count);
}

}  // namespace anynpu::cpu
#endif
