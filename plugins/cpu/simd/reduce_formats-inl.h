// Loads and stores of the floating formats narrower than float32, as vectors of float32.
// Compiled once per Highway target.
#if defined(ANYNPU_REDUCE_FORMATS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYNPU_REDUCE_FORMATS_INL_H
#undef ANYNPU_REDUCE_FORMATS_INL_H
#else
#define ANYNPU_REDUCE_FORMATS_INL_H
#endif

#include <hwy/highway.h>

#include <cstdint>

HWY_BEFORE_NAMESPACE();
namespace anynpu::cpu::HWY_NAMESPACE {
namespace formats {

namespace hn = hwy::HWY_NAMESPACE;

// A sign, an exponent and a mantissa in `Bits`. A format without infinity saturates.
template <typename Bits, int kMantissa, bool kHasInfinity>
struct Minifloat {
  using Stored = Bits;
  static constexpr int kWidth = 8 * sizeof(Bits);
  static constexpr int kBias = (1 << (kWidth - kMantissa - 2)) - 1;
  static constexpr int kDropped = 23 - kMantissa;
  static constexpr int32_t kNan = (1 << (kWidth - 1)) - 1;
  static constexpr int32_t kLargest = kHasInfinity ? kNan >> kMantissa << kMantissa : kNan - 1;
  static constexpr int32_t kRebias = (127 - kBias) << 23;
  static constexpr float kSmallest = 1.0F / (1 << (kBias + kMantissa - 1));

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const Bits* from) {
    const hn::RebindToSigned<D> di;
    const auto bits = hn::PromoteTo(di, hn::LoadU(hn::Rebind<Bits, D>(), from));
    const auto magnitude = hn::And(bits, hn::Set(di, kNan));
    auto wide = hn::Add(hn::ShiftLeft<kDropped>(magnitude), hn::Set(di, kRebias));
    const auto subnormal = hn::Mul(hn::ConvertTo(d, magnitude), hn::Set(d, kSmallest));
    wide = hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, 1 << kMantissa)),
                          hn::BitCast(di, subnormal), wide);
    const auto special = hn::Gt(magnitude, hn::Set(di, kHasInfinity ? kLargest - 1 : kLargest));
    wide = hn::IfThenElse(special, hn::Or(wide, hn::Set(di, 0x7F800000)), wide);
    return hn::BitCast(d, hn::Or(wide, hn::ShiftLeft<32 - kWidth>(hn::Xor(bits, magnitude))));
  }

  template <class D>
  static HWY_INLINE void store(D d, hn::Vec<D> value, Bits* to) {
    const hn::RebindToSigned<D> di;
    const hn::RebindToUnsigned<D> du;
    const auto magnitude = hn::BitCast(di, hn::Abs(value));
    const auto odd = hn::And(hn::ShiftRight<kDropped>(magnitude), hn::Set(di, 1));
    const auto half = hn::Add(odd, hn::Set(di, (1 << (kDropped - 1)) - 1 - kRebias));
    auto bits = hn::Min(hn::ShiftRight<kDropped>(hn::Add(magnitude, half)), hn::Set(di, kLargest));
    // Adding this leaves a subnormal's rounded mantissa in the low bits.
    const auto shifter = hn::Set(d, kSmallest * (1 << 23));
    const auto subnormal =
        hn::Sub(hn::BitCast(di, hn::Add(hn::Abs(value), shifter)), hn::BitCast(di, shifter));
    bits = hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, kRebias + (1 << 23))), subnormal, bits);
    bits = hn::IfThenElse(hn::Gt(magnitude, hn::Set(di, 0x7F800000)), hn::Set(di, kNan), bits);
    const auto sign = hn::ShiftLeft<kWidth - 1>(hn::ShiftRight<31>(hn::BitCast(du, value)));
    const hn::Rebind<Bits, D> narrow;
    hn::StoreU(hn::TruncateTo(narrow, hn::Or(hn::BitCast(du, bits), sign)), narrow, to);
  }
};

using Float8E4M3 = Minifloat<uint8_t, 3, false>;
using Float8E5M2 = Minifloat<uint8_t, 2, true>;

#if HWY_TARGET <= HWY_AVX2 || HWY_ARCH_ARM_A64
struct Float16 {
  using Stored = hwy::float16_t;

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const Stored* from) {
    return hn::PromoteTo(d, hn::LoadU(hn::Rebind<Stored, D>(), from));
  }
  template <class D>
  static HWY_INLINE void store(D /*d*/, hn::Vec<D> value, Stored* to) {
    const hn::Rebind<Stored, D> narrow;
    hn::StoreU(hn::DemoteTo(narrow, value), narrow, to);
  }
};
#else
// Highway's emulation reads infinity and NaN as large numbers.
using Float16 = Minifloat<uint16_t, 10, true>;
#endif

struct BFloat16 {
  using Stored = uint16_t;

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const Stored* from) {
    const auto bits = hn::LoadU(hn::Rebind<Stored, D>(), from);
    return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToUnsigned<D>(), bits)));
  }

  // Rounds in integers, because the x86 instruction flushes subnormals to zero.
  template <class D>
  static HWY_INLINE auto pack(D /*d*/, hn::Vec<D> low, hn::Vec<D> high) {
    const hn::Repartition<Stored, D> narrow;
    return hn::ConcatOdd(narrow, hn::BitCast(narrow, round<D>(high)),
                         hn::BitCast(narrow, round<D>(low)));
  }

 private:
  template <class D>
  static HWY_INLINE auto round(hn::Vec<D> value) {
    const hn::RebindToUnsigned<D> du;
    const auto bits = hn::BitCast(du, value);
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(du, 1));
    return hn::IfThenElse(hn::RebindMask(du, hn::IsNaN(value)), hn::Set(du, 0x7FC00000),
                          hn::Add(hn::Add(bits, odd), hn::Set(du, 0x7FFF)));
  }
};

// A type that is computed on as it is stored.
template <typename T>
struct Plain {
  using Stored = T;

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const T* from) {
    return hn::LoadU(d, from);
  }
  template <class D>
  static HWY_INLINE void store(D d, hn::Vec<D> value, T* to) {
    hn::StoreU(value, d, to);
  }
};

}  // namespace formats
}  // namespace anynpu::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
