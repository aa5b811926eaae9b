#include "values.h"

#include <random>

namespace anynpu::conformance {

Values random_values(anynpu_dtype dtype, size_t count, uint64_t seed) {
  std::mt19937_64 random(seed);
  Values values(count);
  for (Number& value : values) {
    const uint64_t bits = dtype == ANYNPU_BOOL ? random() % 2 : random();
    value = is_integral(dtype) ? decode(reinterpret_cast<const std::byte*>(&bits), dtype)
                               : rounded((static_cast<Number>(bits) * 0x1p-63L) - 1, dtype);
  }
  return values;
}

Values small_values(anynpu_dtype dtype, anynpu_reduce_op op, size_t count, int index,
                    uint64_t seed) {
  const bool has_sign = !is_integral(dtype) || rounded(-1, dtype) < 0;
  int most = size_of(dtype) == 1 ? 2 : 7;
  if (op == ANYNPU_PRODUCT) most = index < 3 ? 2 : 1;
  if (dtype == ANYNPU_BOOL) most = 1;
  std::mt19937_64 random((seed * 1000) + index);
  std::uniform_int_distribution<int> pick(has_sign ? -most : 0, most);
  Values values(count);
  for (Number& value : values) value = pick(random);
  return values;
}

std::vector<std::pair<anynpu_dtype, anynpu_reduce_op>> all_reductions() {
  std::vector<std::pair<anynpu_dtype, anynpu_reduce_op>> all;
  for (size_t d = 0; d < kDtypes.size(); ++d) {
    for (size_t r = 0; r < kReduceOpNames.size(); ++r) {
      const std::pair pair{static_cast<anynpu_dtype>(d), static_cast<anynpu_reduce_op>(r)};
      if (is_reducible(pair.first, pair.second)) all.push_back(pair);
    }
  }
  return all;
}

}  // namespace anynpu::conformance
