#include "memory/range_allocator.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

namespace xfer::test {
namespace {

TEST(RangeAllocator, TakesTheSmallestRangeThatFits) {
  impl::RangeAllocator ranges(10);
  for (uint64_t start = 0; start < 10; ++start) ASSERT_EQ(ranges.allocate(1), start);
  for (const uint64_t start : {0, 2, 1, 6, 7}) ranges.free(start, 1);
  EXPECT_EQ(ranges.allocate(4), std::nullopt);
  EXPECT_EQ(ranges.allocate(2), 6U);
  EXPECT_EQ(ranges.allocate(3), 0U);
}

TEST(RangeAllocator, AgreesWithABitmap) {
  constexpr uint64_t kSize = 200;
  std::mt19937 random(1);
  impl::RangeAllocator ranges(kSize);
  std::vector<char> used(kSize);
  std::vector<std::pair<uint64_t, int>> live;
  for (int step = 0; step < 20000; ++step) {
    if (random() % 2 == 0 && !live.empty()) {
      std::swap(live[random() % live.size()], live.back());
      ranges.free(live.back().first, live.back().second);
      std::fill_n(&used[live.back().first], live.back().second, 0);
      live.pop_back();
      continue;
    }
    const int length = 1 + static_cast<int>(random() % 30);
    const auto start = ranges.allocate(length);
    // It may fail only if no free run is long enough, which takes coalescing.
    ASSERT_EQ(start.has_value(), !std::ranges::search_n(used, length, 0).empty());
    if (!start) continue;
    ASSERT_LE(*start + length, kSize);
    for (int i = 0; i < length; ++i) ASSERT_EQ(std::exchange(used[*start + i], 1), 0);
    live.emplace_back(*start, length);
  }
}

}  // namespace
}  // namespace xfer::test
