// The rules that the engine needs of every schedule, for far more ranks than can be run.

#include <gtest/gtest.h>

#include <deque>
#include <map>
#include <tuple>

#include "collectives/plan.h"

namespace xfer::test {
namespace {

using namespace impl;

constexpr Reduction kInt8ToFp32{{XFER_INT8, XFER_FP32, 128}, XFER_FP32, XFER_SUM};
constexpr Reduction kFp64{Encoding::plain(XFER_FP64), XFER_FP64, XFER_SUM};

/// For each sender and receiver, the round and the count of each message.
using Traffic = std::map<std::pair<int, int>, std::vector<std::pair<uint32_t, uint64_t>>>;

uint64_t output_count(const Shape& shape, int rank, int size) {
  const Operation operation = shape.operation;
  if ((operation == Operation::kReduce || operation == Operation::kGather) && rank != shape.root) {
    return 0;
  }
  const bool has_parts = operation == Operation::kGather || operation == Operation::kAllGather ||
                         operation == Operation::kAllToAll;
  return shape.count * (has_parts ? size : 1);
}

void check_schedules(const Shape& shape, int size, Algorithm algorithm) {
  SCOPED_TRACE(testing::Message() << name_of(shape.operation) << " of " << shape.count << " on "
                                  << size << " ranks, " << name_of(algorithm));
  const Budget budget(Config().resolve(), size);
  Traffic sent;
  Traffic received;
  std::set<uint64_t> chunks;
  for (int rank = 0; rank < size; ++rank) {
    const Topology ranks(rank, size);
    Plan plan;
    plan.make({shape, {}, {}, Partition(shape.count), Partition(shape.count)}, ranks, budget,
              algorithm);
    chunks.insert(plan.chunk);
    ASSERT_LE(plan.window, budget.collectives);
    if (plan.expects_announcement) received[{ranks.after(-1), rank}].emplace_back(0, 0);
    uint64_t written = 0;
    for (const Step& step : plan.schedule.steps()) {
      written += step.to.count;
      for (const int peer : step.peers) {
        if (step.kind == Step::kSend) sent[{rank, peer}].emplace_back(step.lag, step.count());
        if (step.kind != Step::kSend && peer != rank) {
          received[{peer, rank}].emplace_back(step.lag - 1, step.count());
        }
      }
    }
    ASSERT_EQ(written, output_count(shape, rank, size));
  }
  ASSERT_EQ(sent, received);
  ASSERT_EQ(chunks.size(), 1U);
  for (int rank = 0; size > 1 && rank < size; ++rank) {
    ASSERT_EQ((sent[{rank, (rank + 1) % size}].at(0).first), 0U) << "no signature to the neighbour";
  }
}

TEST(Schedules, PairEverySendWithAReceiveAndFitTheStaging) {
  for (const int size : {1, 2, 3, 4, 5, 8, 13, 64, 100}) {
    check_schedules({}, size, Algorithm::kAuto);
    for (const uint64_t count :
         {uint64_t{0}, uint64_t{1}, uint64_t{1001}, (uint64_t{1} << 33) + 1}) {
      check_schedules({Operation::kQuantReduceScatter, kInt8ToFp32, count}, size, Algorithm::kAuto);
      for (const Operation operation :
           {Operation::kReduce, Operation::kReduceScatter, Operation::kBroadcast,
            Operation::kGather, Operation::kScatter, Operation::kAllGather, Operation::kAllToAll}) {
        check_schedules({operation, kFp64, count, size / 2}, size, Algorithm::kAuto);
      }
      for (const Algorithm algorithm : {Algorithm::kOneShot, Algorithm::kTwoShot}) {
        check_schedules({Operation::kQuantAllReduce, kInt8ToFp32, count}, size, algorithm);
        check_schedules({Operation::kAllReduce, kFp64, count}, size, algorithm);
      }
    }
  }
}

TEST(CostModel, TakesTwoShotOnlyWhereItReadsLess) {
  const auto choice = [](const Reduction& reduction, uint64_t count, int ranks) {
    return cheapest_all_reduce({Operation::kAllReduce, reduction, count}, ranks);
  };
  EXPECT_EQ(choice(kFp64, 8, 8), Algorithm::kOneShot);
  EXPECT_EQ(choice(kFp64, 1 << 20, 8), Algorithm::kTwoShot);
  // A peer's quantized input is smaller than its half of the result.
  EXPECT_EQ(choice(kInt8ToFp32, 1 << 26, 2), Algorithm::kOneShot);
  EXPECT_EQ(choice(kInt8ToFp32, 1 << 26, 8), Algorithm::kTwoShot);
}

}  // namespace
}  // namespace xfer::test
