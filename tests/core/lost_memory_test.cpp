#include "core/src/tracker/lost_memory.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>

namespace anynpu {
namespace {

TEST(LostMemory, AgreesWithAFlagForEachByte) {
  std::array<bool, 64> is_lost{};
  LostMemory memory;
  const auto cause = std::make_shared<Error>(ANYNPU_TIMEOUT, "late");
  std::mt19937 random(1);
  for (int step = 0; step < 20'000; ++step) {
    const size_t start = random() % is_lost.size();
    const size_t bytes = random() % std::min<size_t>(is_lost.size() - start + 1, 12);
    bool* first = is_lost.data() + start;
    const AddressRange range(first, bytes);
    ASSERT_EQ(memory.find(range) != nullptr, std::count(first, first + bytes, true) > 0) << step;
    const bool loses = random() % 3 == 0;
    loses ? memory.add(range, cause) : memory.remove(range);
    std::fill_n(first, bytes, loses);
  }
}

}  // namespace
}  // namespace anynpu
