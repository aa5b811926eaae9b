#include "plugins/cpu/simd/reduce.h"

#include <algorithm>
#include <array>
#include <boost/container/small_vector.hpp>
#include <cstring>
#include <type_traits>

#include "anynpu/types.h"
#include "plugins/cpu/simd/targets.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "plugins/cpu/simd/reduce.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include "plugins/cpu/simd/reduce_formats-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace anynpu::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using formats::Plain;

// Four vectors stay in registers from the first input to the output. That is enough work to hide
// the choice of op and output type, so the kernel is compiled per input type only.
template <typename T>
struct FourVectors {
  using D = hn::ScalableTag<T>;
  static constexpr size_t kLanes = hn::MaxLanes(D());
  static constexpr size_t kCount = 4 * kLanes;
  hn::Vec<D> a, b, c, d;

  template <typename Format>
  static HWY_INLINE FourVectors load(const void* array, size_t at) {
    const auto* from = static_cast<const typename Format::Stored*>(array) + at;
    return {Format::load(D(), from), Format::load(D(), from + kLanes),
            Format::load(D(), from + (2 * kLanes)), Format::load(D(), from + (3 * kLanes))};
  }

  template <typename Combine>
  HWY_INLINE void fold(const FourVectors& other, const Combine& combine) {
    a = combine(a, other.a);
    b = combine(b, other.b);
    c = combine(c, other.c);
    d = combine(d, other.d);
  }
};

#define ANYNPU_FOLD(total, next, expression) \
  (total).fold(next, [&](auto x, [[maybe_unused]] auto y) HWY_ATTR { return expression; })

template <typename T>
HWY_INLINE void fold(anynpu_reduce_op op, FourVectors<T>& total, const FourVectors<T>& next) {
  if (HWY_LIKELY(op == ANYNPU_SUM)) return ANYNPU_FOLD(total, next, hn::Add(x, y));
  if (op == ANYNPU_PRODUCT) return ANYNPU_FOLD(total, next, hn::Mul(x, y));
  if constexpr (std::is_floating_point_v<T>) {
    if (op == ANYNPU_MIN) {
      return ANYNPU_FOLD(total, next, hn::IfThenElse(hn::Or(hn::Lt(y, x), hn::IsNaN(y)), y, x));
    }
    ANYNPU_FOLD(total, next, hn::IfThenElse(hn::Or(hn::Gt(y, x), hn::IsNaN(y)), y, x));
  } else {
    if (op == ANYNPU_MIN) return ANYNPU_FOLD(total, next, hn::Min(x, y));
    if (op == ANYNPU_MAX) return ANYNPU_FOLD(total, next, hn::Max(x, y));
    if (op == ANYNPU_BAND) return ANYNPU_FOLD(total, next, hn::And(x, y));
    if (op == ANYNPU_BOR) return ANYNPU_FOLD(total, next, hn::Or(x, y));
    ANYNPU_FOLD(total, next, hn::Xor(x, y));
  }
}

template <typename Format, class D>
HWY_INLINE void store_pair(D d, hn::Vec<D> low, hn::Vec<D> high, void* array, size_t at) {
  auto* to = static_cast<typename Format::Stored*>(array) + at;
  Format::store(d, low, to);
  Format::store(d, high, to + hn::Lanes(d));
}

using Floats = hn::Vec<hn::ScalableTag<float>>;

HWY_INLINE void store_floats(Floats low, Floats high, anynpu_dtype dtype, void* array, size_t at) {
  const hn::ScalableTag<float> d;
  if (dtype == ANYNPU_FLOAT32) return store_pair<Plain<float>>(d, low, high, array, at);
  if (dtype == ANYNPU_BFLOAT16) {
    return hn::StoreU(formats::BFloat16::pack(d, low, high), hn::ScalableTag<uint16_t>(),
                      static_cast<uint16_t*>(array) + at);
  }
  if (dtype == ANYNPU_FLOAT16) return store_pair<formats::Float16>(d, low, high, array, at);
  if (dtype == ANYNPU_FLOAT64) {
    const hn::ScalableTag<double> wide;
    store_pair<Plain<double>>(wide, hn::PromoteLowerTo(wide, low), hn::PromoteUpperTo(wide, low),
                              array, at);
    return store_pair<Plain<double>>(wide, hn::PromoteLowerTo(wide, high),
                                     hn::PromoteUpperTo(wide, high), array, at + hn::Lanes(d));
  }
  if (dtype == ANYNPU_FLOAT8_E5M2) return store_pair<formats::Float8E5M2>(d, low, high, array, at);
  store_pair<formats::Float8E4M3>(d, low, high, array, at);
}

template <typename T>
HWY_INLINE void store(const FourVectors<T>& block, anynpu_dtype dtype, void* array, size_t at) {
  const size_t middle = at + (FourVectors<T>::kCount / 2);
  if constexpr (std::is_same_v<T, float>) {
    store_floats(block.a, block.b, dtype, array, at);
    store_floats(block.c, block.d, dtype, array, middle);
  } else {
    if constexpr (std::is_same_v<T, double>) {
      if (dtype != ANYNPU_FLOAT64) {
        const hn::ScalableTag<float> d;
        const hn::Half<decltype(d)> half;
        return store_floats(
            hn::Combine(d, hn::DemoteTo(half, block.b), hn::DemoteTo(half, block.a)),
            hn::Combine(d, hn::DemoteTo(half, block.d), hn::DemoteTo(half, block.c)), dtype, array,
            at);
      }
    }
    store_pair<Plain<T>>(hn::ScalableTag<T>(), block.a, block.b, array, at);
    store_pair<Plain<T>>(hn::ScalableTag<T>(), block.c, block.d, array, middle);
  }
}

template <typename T>
HWY_NOINLINE void store_last(const FourVectors<T>& block, anynpu_dtype dtype, void* array,
                             size_t at) {
  store(block, dtype, array, at);
}

// Reads the inputs and the addend from `first` on, and writes the output from its start. `count` is
// at least a block. Here op is never AVG, and a divisor of 0 means none. `carried`, if any,
// is the fold of earlier inputs.
template <typename Format, typename T>
HWY_NOINLINE void reduce_blocks(const Reduction& reduction, size_t first, size_t count,
                                const T* carried) {
  const Reduction r = reduction;  // a copy, which the stores cannot alias
  const hn::ScalableTag<T> d;
  // A partial last block is moved back to overlap the one before. As the output may be an input, it
  // is read first and written last.
  const size_t last_at = count - FourVectors<T>::kCount;
  const bool overlaps = count % FourVectors<T>::kCount != 0;
  bool is_last = overlaps;
  FourVectors<T> last;
  for (size_t at = overlaps ? last_at : 0; at <= last_at;) {
    const auto load = [&](const void* array) HWY_ATTR __attribute__((always_inline)) {
      return FourVectors<T>::template load<Format>(array, first + at);
    };
    auto total = carried ? FourVectors<T>::template load<Plain<T>>(carried, at) : load(r.inputs[0]);
    size_t next = carried ? 0 : 1;
    if constexpr (std::is_floating_point_v<T>) {
      if (!r.coefficients.empty()) {
        auto weight = hn::Set(d, static_cast<T>(r.coefficients[0]));
        if (!carried) ANYNPU_FOLD(total, total, hn::Mul(x, weight));
        for (; next < r.inputs.size(); ++next) {
          weight = hn::Set(d, static_cast<T>(r.coefficients[next]));
          ANYNPU_FOLD(total, load(r.inputs[next]), hn::MulAdd(y, weight, x));
        }
      }
    }
    for (; next < r.inputs.size(); ++next) fold(r.op, total, load(r.inputs[next]));
    if constexpr (std::is_floating_point_v<T>) {
      if (r.divisor != 0) {
        ANYNPU_FOLD(total, total, hn::Div(x, hn::Set(d, static_cast<T>(r.divisor))));
      }
      if (r.addend) fold(ANYNPU_SUM, total, load(r.addend));
    }
    if (HWY_UNLIKELY(is_last)) {
      last = total;
      is_last = false;
      at = 0;
    } else {
      store(total, r.output_dtype, r.output, at);
      at += FourVectors<T>::kCount;
    }
  }
  if (overlaps) store_last(last, r.output_dtype, r.output, last_at);
}

#undef ANYNPU_FOLD

constexpr size_t kGroup = 8;

// The hardware prefetches only so many arrays at once, so more inputs than that take turns on a run
// of totals that stays in the cache.
template <typename Format, typename T>
HWY_NOINLINE void reduce_in_groups(const Reduction& r, size_t count) {
  constexpr size_t kRun = (16 << 10) / sizeof(T);
  std::array<T, kRun + FourVectors<T>::kCount> totals;
  const anynpu_dtype wide = std::is_same_v<T, float> ? ANYNPU_FLOAT32 : r.dtype;
  for (size_t at = 0, run = 0; at < count; at += run) {
    run = count - at <= totals.size() ? count - at : kRun;
    for (size_t input = 0; input < r.inputs.size(); input += kGroup) {
      const size_t inputs = std::min(kGroup, r.inputs.size() - input);
      Reduction group = r;
      group.inputs = r.inputs.subspan(input, inputs);
      if (!r.coefficients.empty()) group.coefficients = r.coefficients.subspan(input, inputs);
      group.output = advance(r.output, r.output_dtype, at);
      if (input + inputs < r.inputs.size()) {
        group.divisor = 0;
        group.addend = nullptr;
        group.output = totals.data();
        group.output_dtype = wide;
      }
      reduce_blocks<Format, T>(group, at, run, input > 0 ? totals.data() : nullptr);
    }
  }
}

// Less than a block goes through padded copies, so that it gets the same arithmetic.
HWY_NOINLINE void reduce_padded(void (*kernel)(const Reduction&, size_t), size_t block, Reduction r,
                                size_t count) {
  if (count == 0) return;
  using Padded = std::array<std::byte, 4 * HWY_MAX_BYTES>;
  boost::container::small_vector<Padded, 9> copies(r.inputs.size() + (r.addend ? 1 : 0));
  boost::container::small_vector<const void*, 8> inputs;
  const auto pad = [&](const void* from, Padded& to) {
    return std::memcpy(to.data(), from, count * size_of(r.dtype));
  };
  for (const void* input : r.inputs) inputs.push_back(pad(input, copies[inputs.size()]));
  r.inputs = {inputs.data(), inputs.size()};
  if (r.addend) r.addend = pad(r.addend, copies.back());

  std::array<double, FourVectors<float>::kCount> result;
  void* output = std::exchange(r.output, result.data());
  kernel(r, block);
  std::memcpy(output, result.data(), count * size_of(r.output_dtype));
}

template <typename Format, typename T = typename Format::Stored>
void reduce_as(const Reduction& r, size_t count) {
  if (count < FourVectors<T>::kCount)
    return reduce_padded(reduce_as<Format, T>, FourVectors<T>::kCount, r, count);
  if (r.inputs.size() > kGroup) return reduce_in_groups<Format, T>(r, count);
  reduce_blocks<Format, T>(r, 0, count, nullptr);
}

// Sums in a wider type, so that the mean is right even where the sum would wrap.
template <typename T>
HWY_NOINLINE void average_integers(const Reduction& r, size_t count) {
  using Wide = std::conditional_t<sizeof(T) == 8, __int128, int64_t>;
  const auto divisor = static_cast<int64_t>(r.divisor);
  for (size_t i = 0; i < count; ++i) {
    Wide sum = 0;
    for (const void* input : r.inputs) sum += static_cast<const T*>(input)[i];
    static_cast<T*>(r.output)[i] = static_cast<T>(sum / divisor);
  }
}

template <typename T>
Reducer::Kernel integer_kernel(const Reduction& r) {
  return r.divisor != 0 ? &average_integers<T> : &reduce_as<Plain<T>>;
}

Reducer::Kernel reduce_kernel(const Reduction& r) {
  // clang-format off
  switch (r.dtype) {
    case ANYNPU_BOOL:
    case ANYNPU_UINT8: return integer_kernel<uint8_t>(r);
    case ANYNPU_INT8: return integer_kernel<int8_t>(r);
    case ANYNPU_UINT16: return integer_kernel<uint16_t>(r);
    case ANYNPU_INT16: return integer_kernel<int16_t>(r);
    case ANYNPU_UINT32: return integer_kernel<uint32_t>(r);
    case ANYNPU_INT32: return integer_kernel<int32_t>(r);
    case ANYNPU_UINT64: return integer_kernel<uint64_t>(r);
    case ANYNPU_INT64: return integer_kernel<int64_t>(r);
    case ANYNPU_FLOAT16: return reduce_as<formats::Float16, float>;
    case ANYNPU_BFLOAT16: return reduce_as<formats::BFloat16, float>;
    case ANYNPU_FLOAT32: return reduce_as<Plain<float>>;
    case ANYNPU_FLOAT64: return reduce_as<Plain<double>>;
    case ANYNPU_FLOAT8_E4M3FN: return reduce_as<formats::Float8E4M3, float>;
    default: return reduce_as<formats::Float8E5M2, float>;
  }
  // clang-format on
}

}  // namespace
}  // namespace anynpu::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anynpu::cpu {

HWY_EXPORT(reduce_kernel);

Reducer::Reducer(const Reduction& reduction) : reduction_(reduction) {
  Reduction& r = reduction_;
  const auto is_floating = [](anynpu_dtype type) { return is_reducible(type, ANYNPU_PREMUL_SUM); };
  if (!is_reducible(r.dtype, r.op) ||
      (r.output_dtype != r.dtype && !(is_floating(r.dtype) && is_floating(r.output_dtype)))) {
    fail(ANYNPU_UNSUPPORTED, "cannot reduce {} to {} with {}", name_of(r.dtype),
         name_of(r.output_dtype), name_of(r.op));
  }
  if (r.op != ANYNPU_AVG) {
    r.divisor = 0;
  } else if (r.divisor == 0) {
    r.divisor = static_cast<double>(r.inputs.size());
  } else if (is_integral(r.dtype) && r.divisor != static_cast<double>(int64_t(r.divisor))) {
    fail(ANYNPU_INVALID_ARGUMENT, "cannot divide {} by {}", name_of(r.dtype), r.divisor);
  }
  if (r.op == ANYNPU_AVG || r.op == ANYNPU_PREMUL_SUM) r.op = ANYNPU_SUM;
  if (r.dtype == ANYNPU_BOOL) {
    if (r.op == ANYNPU_SUM || r.op == ANYNPU_MAX) r.op = ANYNPU_BOR;
    if (r.op == ANYNPU_PRODUCT || r.op == ANYNPU_MIN) r.op = ANYNPU_BAND;
  }
  kernel_ = HWY_DYNAMIC_DISPATCH(reduce_kernel)(r);
}

}  // namespace anynpu::cpu
#endif
