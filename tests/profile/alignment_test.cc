#include "profile/reports/alignment.h"

#include <gtest/gtest.h>

#include <random>

namespace xfer::impl::profile {
namespace {

using Symbols = std::vector<uint32_t>;

Symbols random_symbols(std::mt19937& random, size_t length, uint32_t kinds) {
  Symbols symbols(length);
  for (uint32_t& symbol : symbols) symbol = random() % kinds;
  return symbols;
}

size_t longest_common(const Symbols& left, const Symbols& right) {
  std::vector<size_t> row(right.size() + 1);
  for (const uint32_t symbol : left) {
    const std::vector<size_t> above = row;
    for (size_t at = 0; at < right.size(); ++at) {
      row[at + 1] = symbol == right[at] ? above[at] + 1 : std::max(row[at], above[at + 1]);
    }
  }
  return row.back();
}

size_t checked_matches(const Symbols& left, const Symbols& right) {
  const std::vector<Match> matches = align(left, right);
  for (size_t at = 0; at < matches.size(); ++at) {
    const auto [x, y] = matches[at];
    if (left.at(x) != right.at(y) ||
        (at > 0 && (x <= matches[at - 1].left || y <= matches[at - 1].right))) {
      ADD_FAILURE() << "match " << at << " is wrong";
      break;
    }
  }
  return matches.size();
}

TEST(Alignment, IsALongestWhereTheEditsAreFew) {
  std::mt19937 random(1);
  for (int round = 0; round < 1000; ++round) {
    const uint32_t kinds = 1 + random() % 8;
    const Symbols left = random_symbols(random, random() % 50, kinds);
    const Symbols right = random_symbols(random, random() % 50, kinds);
    ASSERT_EQ(checked_matches(left, right), longest_common(left, right)) << round;
  }
}

TEST(Alignment, IsNearlyALongestWhereAllDiffers) {
  std::mt19937 random(2);
  const Symbols left = random_symbols(random, 2000, 6);
  const Symbols right = random_symbols(random, 2000, 6);
  const size_t longest = longest_common(left, right);
  ASSERT_GT(2 * (2000 - longest), kExactEdits);
  EXPECT_GT(checked_matches(left, right), longest * 95 / 100);
}

TEST(Alignment, FindsItsWayPastALongInsertion) {
  std::mt19937 random(3);
  const Symbols left = random_symbols(random, 60'000, 30);
  const Symbols extra = random_symbols(random, 20'000, 30);
  Symbols right = left;
  right.insert(right.begin() + 15'000, extra.begin(), extra.end());
  EXPECT_GT(checked_matches(left, right), left.size() - 50);
}

TEST(Alignment, KeepsRepeatedLayersTogetherThroughManyEdits) {
  std::mt19937 random(4);
  const Symbols layer = random_symbols(random, 40, 12);
  Symbols left;
  Symbols right;
  for (size_t at = 0; at < 200'000; ++at) {
    left.push_back(layer[at % layer.size()]);
    if (at % layer.size() != 7) right.push_back(left.back());
  }
  EXPECT_EQ(checked_matches(left, right), right.size());
}

}  // namespace
}  // namespace xfer::impl::profile
