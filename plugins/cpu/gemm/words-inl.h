// How each dtype becomes vectors of words, and how sums become y. Compiled once per Highway target.
#if defined(ANYNPU_GEMM_WORDS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYNPU_GEMM_WORDS_INL_H
#undef ANYNPU_GEMM_WORDS_INL_H
#else
#define ANYNPU_GEMM_WORDS_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <type_traits>

#include "plugins/cpu/gemm/matrix.h"
#include "plugins/cpu/simd/reduce_formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace anynpu::cpu::HWY_NAMESPACE::words {

namespace hn = hwy::HWY_NAMESPACE;

// The first `count` values of a vector, followed by zeros.
template <typename T>
struct Padded {
  HWY_ALIGN T values[HWY_MAX_BYTES / sizeof(T)];

  HWY_INLINE const T* load(const T* from, int64_t count) {
    const hn::ScalableTag<uint8_t> d;
    const auto bytes = hn::LoadN(d, reinterpret_cast<const uint8_t*>(from), count * sizeof(T));
    hn::Store(bytes, d, reinterpret_cast<uint8_t*>(values));
    return values;
  }
  // Reads just the kWritten values that were stored, so that the load need not wait for the store.
  template <size_t kWritten>
  HWY_INLINE void store(T* to, int64_t count) const {
    const hn::FixedTag<uint8_t, kWritten * sizeof(T)> d;
    const auto bytes = hn::Load(d, reinterpret_cast<const uint8_t*>(values));
    hn::StoreN(bytes, d, reinterpret_cast<uint8_t*>(to), count * sizeof(T));
  }
};

// One value a word.
template <typename Format, typename SumType>
struct Single {
  using Stored = Format::Stored;
  using Sum = SumType;
  using D = hn::ScalableTag<Sum>;
  using V = hn::Vec<D>;
  using Packed = Single<formats::Plain<Sum>, Sum>;
  static constexpr int64_t kLanes = hn::MaxLanes(D());
  static constexpr int64_t kValues = 1;

  static HWY_INLINE V widen(const Stored* from) { return Format::load(D(), from); }
  static HWY_INLINE void narrow(V sums, Stored* to) {
    if constexpr (std::is_same_v<Format, formats::BFloat16>) {
      const hn::Rebind<Stored, D> half;
      hn::StoreU(hn::LowerHalf(half, Format::pack(D(), sums, sums)), half, to);
    } else {
      Format::store(D(), sums, to);
    }
  }
  // Consecutive words of one lane.
  static HWY_INLINE V along(const Stored* from) { return widen(from); }
  // One word of consecutive lanes; `next` holds their following values along K.
  static HWY_INLINE V across(const Stored* from, const Stored* /*next*/) { return widen(from); }
  static HWY_INLINE V multiply_add(V a, V b, V sums) { return hn::MulAdd(a, b, sums); }
};

using Float64 = Single<formats::Plain<double>, double>;
using Float32 = Single<formats::Plain<float>, float>;
using Float16 = Single<formats::Float16, float>;

#if HWY_NATIVE_DOT_BF16
struct PackedPairs : Float32 {
  using Packed = PackedPairs;

  static HWY_INLINE V multiply_add(V a, V b, V sums) {
    const hn::Repartition<hwy::bfloat16_t, D> pairs;
    V unused = hn::Zero(D());  // only the emulation needs a second sum
    return hn::ReorderWidenMulAccumulate(D(), hn::BitCast(pairs, a), hn::BitCast(pairs, b), sums,
                                         unused);
  }
};

struct BFloat16Words : Single<formats::BFloat16, float> {
  using Packed = PackedPairs;
  static constexpr int64_t kValues = 2;

  static HWY_INLINE void narrow(V sums, Stored* to) {
    const hn::Rebind<Stored, D> half;
    hn::StoreU(hn::BitCast(half, hn::DemoteTo(hn::Rebind<hwy::bfloat16_t, D>(), sums)), half, to);
  }
  static HWY_INLINE V along(const Stored* from) {
    return hn::BitCast(D(), hn::LoadU(hn::Repartition<Stored, D>(), from));
  }
  static HWY_INLINE V across(const Stored* from, const Stored* next) {
    const hn::Repartition<Stored, D> full;
    const hn::Rebind<Stored, D> half;
    return hn::BitCast(
        D(), hn::InterleaveWholeLower(full, hn::ResizeBitCast(full, hn::LoadU(half, from)),
                                      hn::ResizeBitCast(full, hn::LoadU(half, next))));
  }
};
#else
using BFloat16Words = Single<formats::BFloat16, float>;
#endif

template <typename W>
HWY_INLINE W::V load_bias(const Matrix& bias, int64_t row, int64_t col, int64_t count) {
  const auto* from =
      static_cast<const W::Stored*>(bias.data) + (row * bias.row_stride) + (col * bias.col_stride);
  if (HWY_LIKELY(bias.col_stride == 1 && count == W::kLanes)) return W::widen(from);
  Padded<typename W::Stored> padded;
  if (bias.col_stride == 1) return W::widen(padded.load(from, count));
  std::fill_n(padded.values, W::kLanes, *from);
  for (int64_t i = 1; bias.col_stride != 0 && i < count; ++i) {
    padded.values[i] = from[i * bias.col_stride];
  }
  return W::widen(padded.values);
}

// Some rows and columns of a product's sums. Rows are padded to whole vectors.
struct Finished {
  const void* sums;
  int64_t stride;
  int64_t row;
  int64_t col;
  int64_t rows;
  int64_t cols;
};

template <typename Y, typename Bias>
HWY_INLINE void finish_as(const Product& product, const Finished part) {
  using Sum = Y::Sum;
  const typename Y::D d;
  const auto alpha = hn::Set(d, static_cast<Sum>(product.alpha));
  const auto beta = hn::Set(d, static_cast<Sum>(product.beta));
  const Matrix bias = product.bias;
  const int64_t y_stride = product.y.row_stride;
  auto* y = static_cast<Y::Stored*>(product.y.data) + (part.row * y_stride) + part.col;
  const auto* sums = static_cast<const Sum*>(part.sums);
  for (int64_t i = 0; i < part.rows; ++i, y += y_stride, sums += part.stride) {
    const auto value = [&](int64_t j, int64_t count) HWY_ATTR {
      const auto scaled = hn::Mul(alpha, hn::LoadU(d, sums + j));
      if (bias.data == nullptr) return scaled;
      return hn::MulAdd(beta, load_bias<Bias>(bias, part.row + i, part.col + j, count), scaled);
    };
    int64_t j = 0;
    for (; j + Y::kLanes <= part.cols; j += Y::kLanes) Y::narrow(value(j, Y::kLanes), y + j);
    if (j < part.cols) {
      Padded<typename Y::Stored> padded;
      Y::narrow(value(j, part.cols - j), padded.values);
      padded.template store<Y::kLanes>(y + j, part.cols - j);
    }
  }
}

// Scales the sums, adds the bias and rounds into y.
template <typename W>
HWY_NOINLINE void finish(const Product& product, const Finished& part) {
  using Wide = Single<formats::Plain<typename W::Sum>, typename W::Sum>;
  const bool wide_y = product.y.element_bytes() == sizeof(typename W::Sum);
  if (product.bias.dtype == product.x.dtype) {
    wide_y ? finish_as<Wide, W>(product, part) : finish_as<W, W>(product, part);
  } else {
    wide_y ? finish_as<Wide, Wide>(product, part) : finish_as<W, Wide>(product, part);
  }
}

}  // namespace anynpu::cpu::HWY_NAMESPACE::words
HWY_AFTER_NAMESPACE();

#endif
