#include "transport/link/replay_buffer.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>
#include <vector>

namespace xfer::impl {
namespace {

std::vector<std::byte> read_from(ReplayBuffer& buffer, uint64_t position) {
  std::vector<std::byte> bytes;
  std::array<BufferView, 3> room;
  while (position + bytes.size() < buffer.end()) {
    for (const BufferView& piece : buffer.read(position + bytes.size(), room))
      bytes.insert(bytes.end(), piece.data, piece.data + piece.bytes);
  }
  return bytes;
}

TEST(ReplayBuffer, GivesBackWhatWasWrittenThoughTheWriterReusesAllThatIsNotBorrowed) {
  constexpr size_t kStream = 8 * kMiB;
  std::vector<std::byte> truth(kStream);
  for (size_t i = 0; i < kStream; ++i) truth[i] = static_cast<std::byte>(1 + (i % 251));
  int loans = 0;
  for (uint64_t seed = 0; seed < 10; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    std::vector<std::byte> source = truth;
    ReplayBuffer buffer;
    uint64_t acknowledged = 0;
    uint64_t reused = 0;
    while (buffer.end() < kStream - kMiB) {
      const BufferView piece{&source[buffer.end()],
                             1 + (random() % (random() % 2 > 0 ? 99 : kMiB))};
      buffer.append({&piece, 1}, 1 + (random() % piece.bytes), random() % 4 > 0);
      if (random() % 3 == 0) {
        acknowledged += random() % (buffer.end() - acknowledged + 1);
        buffer.release(acknowledged);
      }
      if (random() % 3 == 0) buffer.copy_borrowed(random() % (256 * kKiB));
      if (buffer.borrowed() > 0) ++loans;
      const uint64_t returned = buffer.end() - buffer.borrowed();
      ASSERT_GE(returned, reused);
      std::fill(&source[reused], &source[returned], std::byte{0});
      reused = returned;
      if (random() % 8 > 0) continue;
      ASSERT_TRUE(std::ranges::equal(read_from(buffer, acknowledged),
                                     std::span(truth).first(buffer.end()).subspan(acknowledged)));
      ASSERT_EQ(buffer.borrowed(), 0U);
    }
  }
  EXPECT_GT(loans, 0);
}

}  // namespace
}  // namespace xfer::impl
