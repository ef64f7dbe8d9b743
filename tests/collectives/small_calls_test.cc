// The straight paths for small calls, where they hand over to the general ones, and the plans that
// a communicator keeps.

#include <numeric>

#include "support/arrays.h"
#include "support/labels.h"
#include "support/ranks.h"

namespace xfer::test {
namespace {

constexpr std::array kMethods = {"auto", "direct", "staged", "streamed"};

/// Around the first cache line, the cell, and the smallest message that may be streamed or lent.
constexpr std::array<uint64_t, 12> kCounts = {0, 1, 4, 5, 16, 17, 84, 85, 1023, 1024, 4096, 9001};

Bytes part_of(const Bytes& whole, size_t index, size_t bytes) {
  const auto part = std::span(whole).subspan(index * bytes, bytes);
  return {part.begin(), part.end()};
}

/// Makes each call of one round, with `count` fp32 elements in a message.
void check_calls(Communicator& comm, uint64_t count, Where where) {
  const int ranks = comm.size();
  const int rank = comm.rank();
  const size_t bytes = count * sizeof(float);
  const auto inputs = random_plain(ranks, XFER_FP32, ranks * count, count);
  const Bytes sums = reference::all_reduce(inputs, ranks * count, XFER_FP32, XFER_SUM);
  const auto parts_at = [&](size_t index) {
    Bytes all;
    for (const Input& input : inputs)
      std::ranges::copy(part_of(input.elements, index, bytes), std::back_inserter(all));
    return all;
  };
  const Placed in(inputs[rank].elements, where, comm.device());
  const Placed part(bytes, where, comm.device());
  const Placed whole(ranks * bytes, where, comm.device());
  const int root = static_cast<int>(count % ranks);
  SCOPED_TRACE(testing::Message() << count << " elements");

  check(xfer_all_reduce(in.data(), part.data(), count, XFER_FP32, XFER_SUM, comm.get(), nullptr));
  EXPECT_TRUE(same_bits(part.read(), part_of(sums, 0, bytes), XFER_FP32));
  check(
      xfer_reduce_scatter(in.data(), part.data(), count, XFER_FP32, XFER_SUM, comm.get(), nullptr));
  EXPECT_TRUE(same_bits(part.read(), part_of(sums, rank, bytes), XFER_FP32));
  check(xfer_broadcast(in.data(), part.data(), count, XFER_FP32, root, comm.get(), nullptr));
  EXPECT_EQ(part.read(), part_of(inputs[root].elements, 0, bytes));
  check(xfer_all_gather(in.data(), whole.data(), count, XFER_FP32, comm.get(), nullptr));
  EXPECT_EQ(whole.read(), parts_at(0));
  check(xfer_all_to_all(in.data(), whole.data(), count, XFER_FP32, comm.get(), nullptr));
  EXPECT_EQ(whole.read(), parts_at(rank));
  const int previous = (rank + ranks - 1) % ranks;
  comm.send_recv_batch(
      {recv_from(previous, part.span()), send_to((rank + 1) % ranks, in.span().first(bytes))});
  EXPECT_EQ(part.read(), part_of(inputs[previous].elements, 0, bytes));
}

TEST(SmallCalls, AreRightWhateverEachRankUsesToSend) {
  run_ranks(3, [](Rank& rank) {
    for (size_t turn = rank.rank(); turn < rank.rank() + kMethods.size(); ++turn) {
      Communicator comm = rank.connect({{"host_copy", kMethods[turn % kMethods.size()]}});
      for (const uint64_t count : kCounts) {
        check_calls(comm, count, Where::kXfer);
        check_calls(comm, count, kEverywhere[(turn + count) % 3]);
      }
    }
  });
}

TEST(SmallCalls, AreRightInACycleOfMoreShapesThanThereArePlans) {
  run_connected(2, [](Communicator& comm) {
    for (const uint64_t shapes : {8, 40}) {
      for (uint64_t call = 0; call < 3 * shapes; ++call)
        check_calls(comm, 1 + (call % shapes), Where::kHeap);
    }
  });
}

LABEL("SmallCalls.ARootFarAheadOfItsReceiversLosesNothing", kWaits | kThreads);
TEST(SmallCalls, ARootFarAheadOfItsReceiversLosesNothing) {
  run_connected(3, [](Communicator& comm) {
    for (int call = 0; call < 600; ++call) {
      if (call % 200 == 100 * comm.rank() - 100) sleep_for_ms(30);
      std::vector<int> expected(call < 300 ? 3 : 2000);
      std::iota(expected.begin(), expected.end(), call);
      std::vector<int> data = comm.rank() == 0 ? expected : std::vector<int>(expected.size());
      comm.broadcast(data, 0);
      ASSERT_EQ(data, expected);
    }
  });
}

}  // namespace
}  // namespace xfer::test
