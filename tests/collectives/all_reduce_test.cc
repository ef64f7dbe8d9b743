#include <sched.h>
#include <sys/mman.h>

#include <atomic>
#include <cmath>
#include <limits>
#include <thread>

#include "support/arrays.h"
#include "support/labels.h"
#include "support/ranks.h"

namespace xfer::test {
namespace {

/// In place if `to` is empty.
void check_all_reduce(Communicator& comm, xfer_dtype type, xfer_op op, uint64_t count, Where from,
                      std::optional<Where> to) {
  const auto inputs = random_plain(comm.size(), type, count, count + op);
  const Bytes& mine = inputs[comm.rank()].elements;
  const Placed send(mine, from, comm.device());
  const Placed apart(to ? mine.size() : 0, to.value_or(from), comm.device());
  const Placed& recv = to ? apart : send;
  check(xfer_all_reduce(send.data(), recv.data(), count, type, op, comm.get(), nullptr));
  EXPECT_TRUE(same_bits(recv.read(), reference::all_reduce(inputs, count, type, op), type))
      << "type " << type << ", op " << op << ", count " << count;
  if (to) {
    EXPECT_EQ(send.read(), mine);
  }
}

class AllReduce : public testing::TestWithParam<int> {};

INSTANTIATE_TEST_SUITE_P(Ranks, AllReduce, testing::Values(1, 2, 3, 5, 8),
                         testing::PrintToStringParamName());

LABEL("AllReduce.IsExactForEveryTypeAndOp/8", kAlsoOnGpu);
LABEL("AllReduce.IsExactForEveryTypeAndOp/3", kAnyDevice);
TEST_P(AllReduce, IsExactForEveryTypeAndOp) {
  run_connected(GetParam(), [](Communicator& comm) {
    size_t turn = comm.rank();
    for (const auto& [type, op] : all_plain_reductions()) {
      for (const uint64_t count : {5, 6001}) {
        ++turn;
        check_all_reduce(comm, type, op, count, kEverywhere[turn % 3], kEverywhere[turn / 3 % 3]);
      }
    }
  });
}

LABEL("AllReduce.WorksInPlaceAndOutOfPlaceOnEverySchema/2", kAnyDevice);
LABEL("AllReduce.WorksInPlaceAndOutOfPlaceOnEverySchema/8", kLong);
TEST_P(AllReduce, WorksInPlaceAndOutOfPlaceOnEverySchema) {
  run_ranks(GetParam(), [](Rank& rank) {
    for (const char* algorithm : {"one_shot", "two_shot"}) {
      Communicator comm = rank.connect({{"algorithm", algorithm}, {"chunk_size", "16K"}});
      for (const uint64_t count : {0, 1, 33, 129, 40001}) {
        for (const Where from : kEverywhere) {
          check_all_reduce(comm, XFER_BF16, XFER_SUM, count, from, std::nullopt);
          // Ranks need not agree on whether the call is in place.
          check_all_reduce(comm, XFER_INT32, XFER_SUM, count, from,
                           rank.rank() % 2 == 0 ? std::optional(from) : std::nullopt);
          for (const Where to : kEverywhere)
            check_all_reduce(comm, XFER_FP32, XFER_SUM, count, from, to);
        }
      }
    }
  });
}

/// Averages of `value`, by each collective that reduces. The first element is infinite on one rank.
void check_average_of(Communicator& comm, xfer_dtype type, double value, Where where) {
  constexpr uint64_t kCount = 200;
  Bytes input(reference::bytes(type, kCount * comm.size()));
  for (uint64_t i = 0; i < kCount * comm.size(); ++i) {
    const bool is_infinite = i % kCount == 0 && comm.rank() == 1;
    reference::set_code(input, type, i, reference::encode(type, is_infinite ? INFINITY : value));
  }
  const Placed send(input, where, comm.device());
  const auto expect = [&](const char* name, bool has_result, auto call, auto... root) {
    const Placed recv(reference::bytes(type, kCount), where, comm.device());
    check(call(send.data(), recv.data(), kCount, type, XFER_AVG, root..., comm.get(), nullptr));
    const Bytes found = recv.read();
    const auto at = [&](uint64_t i) {
      return reference::decode(type, reference::code_at(found, type, i));
    };
    if (!has_result) return;
    EXPECT_EQ(at(0), INFINITY) << name;
    for (uint64_t i = 1; i < kCount; ++i)
      ASSERT_NEAR(at(i) / value, 1, 1e-6) << name << ", type " << type << ", element " << i;
  };
  expect("all_reduce", true, xfer_all_reduce);
  expect("reduce_scatter", true, xfer_reduce_scatter);
  expect("reduce", comm.rank() == 2, xfer_reduce, 2);
}

TEST(AllReduce, AnAverageOfTheLargestValuesIsFiniteWithEveryAlgorithm) {
  for (const int size : {4, 5}) {
    run_ranks(size, [](Rank& rank) {
      for (const char* algorithm : {"one_shot", "two_shot", "tree", "halving", "hierarchical"}) {
        Communicator comm = rank.connect({{"algorithm", algorithm},
                                          {"host_id", std::to_string(rank.rank() / 2)},
                                          {"reduction_order", "any"},
                                          {"staging_size", "1M"}});
        SCOPED_TRACE(algorithm);
        const Where where = kEverywhere[rank.rank() % 3];
        check_average_of(comm, XFER_FP16, 65504, where);
        check_average_of(comm, XFER_BF16, -0x1.fep127, where);
        check_average_of(comm, XFER_FP32, std::numeric_limits<float>::max(), where);
        check_average_of(comm, XFER_FP64, std::numeric_limits<double>::lowest(), where);
      }
    });
  }
}

TEST(AllReduce, AnAverageOfIntegersDoesNotWrapWithAnyAlgorithm) {
  run_ranks(4, [](Rank& rank) {
    for (const char* algorithm : {"one_shot", "tree", "halving", "hierarchical"}) {
      Communicator comm = rank.connect({{"algorithm", algorithm},
                                        {"host_id", std::to_string(rank.rank() / 2)},
                                        {"reduction_order", "any"},
                                        {"staging_size", "1M"}});
      SCOPED_TRACE(algorithm);
      const int8_t odd_one = rank.rank() == 0 ? -127 : -128;
      std::array<int8_t, 3> small = {100, -128, odd_one};
      comm.all_reduce(small, XFER_AVG);
      EXPECT_THAT(small, testing::ElementsAre(100, -128, -127));
      std::array large = {UINT64_MAX - rank.rank()};
      comm.all_reduce(large, XFER_AVG);
      EXPECT_EQ(large[0], UINT64_MAX - 2);
    }
  });
}

LABEL("AllReduce.CrossesDevicesAndSegments", kAnyDevice);
TEST(AllReduce, CrossesDevicesAndSegments) {
  run_ranks(2, [](Rank& rank) {
    Communicator comm = rank.connect({{"alloc_segment_size", "2M"}});
    for (int device = 0; device < device_count(); ++device) {
      const Placed send(Bytes(5000, std::byte(device)), Where::kDevice, device);
      const Placed recv(5000, Where::kDevice, (device + rank.rank() + 1) % device_count());
      comm.all_reduce(send.span(), recv.span());
      EXPECT_EQ(recv.read(), Bytes(5000, std::byte(2 * device)));
    }
  });
}

LABEL("AllReduce.RunsOnSeveralCommunicatorsAtOnce", kThreads);
TEST(AllReduce, RunsOnSeveralCommunicatorsAtOnce) {
  run_ranks(3, [](Rank& rank) {
    std::array comms = {rank.connect(), rank.connect()};
    const auto work = [](Communicator& comm, uint64_t count) {
      for (int i = 0; i < 50; ++i) {
        check_all_reduce(comm, XFER_INT64, XFER_SUM, count + i, Where::kXfer, Where::kHeap);
      }
    };
    const std::jthread other([&] { work(comms[0], 10); });
    work(comms[1], 3000);
  });
}

TEST(AllReduce, RunsEightRanksOnOneCore) {
  run_ranks(8, [core = ::sched_getcpu()](Rank& rank) {
    cpu_set_t only{};
    CPU_SET(core, &only);
    ASSERT_EQ(::sched_setaffinity(0, sizeof only, &only), 0);
    Communicator comm = rank.connect();
    for (int i = 0; i < 5000; ++i) {
      std::array value = {i + rank.rank()};
      comm.all_reduce(value);
      ASSERT_EQ(value[0], (8 * i) + 28);
    }
  });
}

TEST_P(AllReduce, BarrierHoldsEveryRankUntilAllHaveCome) {
  void* const shared =
      ::mmap(nullptr, sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  auto& arrived = *static_cast<std::atomic<int>*>(shared);
  run_connected(GetParam(), [&](Communicator& comm) {
    for (int round = 1; round <= 40; ++round) {
      if (round % comm.size() == comm.rank()) sleep_for_ms(2);
      ++arrived;
      comm.barrier();
      EXPECT_GE(arrived, round * comm.size());
    }
  });
  ::munmap(shared, sizeof(int));
}

}  // namespace
}  // namespace xfer::test
