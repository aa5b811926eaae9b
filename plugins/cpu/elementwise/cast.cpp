#include "plugins/cpu/elementwise/cast.h"

#include <algorithm>
#include <type_traits>

#include "anynpu/types.h"
#include "plugins/cpu/simd/reduce.h"
#include "plugins/cpu/simd/targets.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "plugins/cpu/elementwise/cast.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace anynpu::cpu::HWY_NAMESPACE {
namespace {

// A bool is read and written as a byte.
template <typename T>
using Stored = std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>;

template <typename From, typename To>
void cast_as(const void* from, void* to, int64_t count) {
  const auto* source = static_cast<const Stored<From>*>(from);
  auto* target = static_cast<Stored<To>*>(to);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    if constexpr (std::is_same_v<From, bool> || std::is_same_v<To, bool>) {
      target[i] = source[i] != 0 ? 1 : 0;
    } else if constexpr (std::is_floating_point_v<From> && sizeof(To) < 4) {
      // Through a wide integer, so that values out of range wrap.
      target[i] = static_cast<To>(static_cast<hwy::MakeSigned<From>>(source[i]));
    } else {
      target[i] = static_cast<To>(source[i]);  // NOLINT(bugprone-signed-char-misuse)
    }
  }
}

// Integers wrap, so one loop serves the signed and the unsigned target of a size.
template <typename From, typename To>
using Target = std::conditional_t<std::is_integral_v<From>, std::make_unsigned_t<To>, To>;

template <typename From>
void cast_from(const void* from, void* to, anynpu_dtype to_dtype, int64_t count) {
  switch (to_dtype) {
    case ANYNPU_BOOL:
      return cast_as<From, bool>(from, to, count);
    case ANYNPU_UINT8:
    case ANYNPU_INT8:
      return cast_as<From, uint8_t>(from, to, count);
    case ANYNPU_UINT16:
    case ANYNPU_INT16:
      return cast_as<From, uint16_t>(from, to, count);
    case ANYNPU_UINT32:
      return cast_as<From, uint32_t>(from, to, count);
    case ANYNPU_INT32:
      return cast_as<From, Target<From, int32_t>>(from, to, count);
    case ANYNPU_UINT64:
      return cast_as<From, uint64_t>(from, to, count);
    case ANYNPU_INT64:
      return cast_as<From, Target<From, int64_t>>(from, to, count);
    case ANYNPU_FLOAT32:
      return cast_as<From, float>(from, to, count);
    default:
      return cast_as<From, double>(from, to, count);
  }
}

}  // namespace

// Between the types that C++ has.
void cast_native(const void* from, anynpu_dtype from_dtype, void* to, anynpu_dtype to_dtype,
                 int64_t count) {
  // In the order of anynpu_dtype; the half types do not come here.
  static constexpr std::array kCasts{cast_from<bool>,     cast_from<uint8_t>,  cast_from<int8_t>,
                                     cast_from<uint16_t>, cast_from<int16_t>,  cast_from<uint32_t>,
                                     cast_from<int32_t>,  cast_from<uint64_t>, cast_from<int64_t>,
                                     cast_from<float>,    cast_from<float>,    cast_from<float>,
                                     cast_from<double>};
  kCasts[from_dtype](from, to, to_dtype, count);
}

}  // namespace anynpu::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anynpu::cpu {

HWY_EXPORT(cast_native);

void cast(const void* from, anynpu_dtype from_dtype, void* to, anynpu_dtype to_dtype,
          int64_t count) {
  if (!is_integral(from_dtype) && !is_integral(to_dtype)) {
    return convert(from, from_dtype, to, to_dtype, count);
  }
  const auto is_native = [](anynpu_dtype dtype) {
    return is_integral(dtype) || size_of(dtype) >= sizeof(float);
  };
  if (is_native(from_dtype) && is_native(to_dtype)) {
    return HWY_DYNAMIC_DISPATCH(cast_native)(from, from_dtype, to, to_dtype, count);
  }
  constexpr int64_t kStep = 2048;
  alignas(64) float middle[kStep];
  for (int64_t start = 0; start < count; start += kStep) {
    const int64_t length = std::min(kStep, count - start);
    cast(static_cast<const std::byte*>(from) + (start * size_of(from_dtype)), from_dtype, middle,
         ANYNPU_FLOAT32, length);
    cast(middle, ANYNPU_FLOAT32, advance(to, to_dtype, start), to_dtype, length);
  }
}

}  // namespace anynpu::cpu
#endif
