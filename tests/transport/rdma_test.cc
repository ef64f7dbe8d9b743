// What RDMA spares collectives and sends. These tests use the library's internals, for its
// counters.

#include <algorithm>
#include <filesystem>

#include "memory/heap.h"
#include "support/inner_ranks.h"
#include "support/labels.h"
#include "support/sockets.h"
#include "support/working.h"
#include "transport/fabric/endpoint.h"

namespace xfer::test {
namespace {

using namespace impl;

constexpr size_t kBytes = 16 * kMiB;
/// For the headers of the messages.
constexpr size_t kSlack = 16 * kKiB;

std::unique_ptr<impl::Communicator> connect_by_fabric(Rank& rank) {
  return connect_inner(rank, {{"transport", "fabric"},
                              {"fabric_provider", fabric_provider()},
                              {"heartbeat_timeout", "60"}});
}

/// Sends rank 0's buffer, filled with `value`, to rank 1's. Returns the bytes that this rank has
/// copied, and those that the network has moved in place.
std::pair<uint64_t, uint64_t> pass(impl::Communicator& comm, std::byte* data, std::byte value) {
  const int rank = comm.ranks().rank();
  std::fill_n(data, kBytes, rank == 0 ? value : std::byte{0});
  FabricCounters& counters = FabricCounters::of_this_process();
  counters.copied = counters.in_place = 0;
  std::array batch = {
      SendRecvRequest{{rank == 0 ? XFER_SEND : XFER_RECV, locate("data", data, kBytes), kBytes,
                       XFER_UINT8, 1 - rank}}};
  comm.transfer("a transfer", batch, nullptr);
  EXPECT_EQ(std::count(data, data + kBytes, value), kBytes);
  return {counters.copied, counters.in_place};
}

auto is_not_copied() { return testing::Pair(testing::Lt(kSlack), kBytes); }
auto is_copied_once() {
  return testing::Pair(testing::AllOf(testing::Ge(kBytes), testing::Lt(kBytes + kSlack)), 0);
}

TEST(Rdma, MovesRegisteredMemoryWithNoCopyEvenIfItsAddressIsReused) {
  run_ranks(2, [](Rank& rank) {
    const auto comm = connect_by_fabric(rank);
    std::set<std::byte*> addresses;
    for (const std::byte value : {std::byte{1}, std::byte{2}, std::byte{3}}) {
      const std::shared_ptr<std::byte> buffer(allocate(kBytes, XFER_HOST), deallocate);
      addresses.insert(buffer.get());
      EXPECT_THAT(pass(*comm, buffer.get(), value), is_not_copied());
    }
    EXPECT_EQ(addresses.size(), 1);

    std::vector<std::byte> own(kBytes);
    EXPECT_THAT(pass(*comm, own.data(), std::byte{4}), is_copied_once());
    register_range(own.data(), kBytes);
    EXPECT_THAT(pass(*comm, own.data(), std::byte{5}), is_not_copied());
    deregister_range(own.data());
    EXPECT_THAT(pass(*comm, own.data(), std::byte{6}), is_copied_once());
  });
}

TEST(Rdma, ReducesRegisteredMemoryWithNoCopy) {
  run_ranks(2, [](Rank& rank) {
    const auto comm = connect_by_fabric(rank);
    const std::shared_ptr<std::byte> buffer(allocate(kBytes, XFER_HOST), deallocate);
    const std::span values(reinterpret_cast<int*>(buffer.get()), kBytes / sizeof(int));
    std::ranges::fill(values, rank.rank() + 1);
    const std::shared_ptr<std::byte> output(allocate(kBytes, XFER_HOST), deallocate);
    const std::span sums(reinterpret_cast<int*>(output.get()), values.size());
    comm->collective(plain_call(Operation::kAllReduce, comm->ranks(),
                                {values.data(), sums.data(), values.size(), XFER_INT32}),
                     nullptr);
    EXPECT_EQ(std::ranges::count(sums, 3), std::ssize(sums));
    EXPECT_GE(FabricCounters::of_this_process().in_place, kBytes);
    // In place, the engine stages what it will overwrite, and the network reads that copy.
    sum_inner(*comm, values);
    EXPECT_EQ(std::ranges::count(values, 3), std::ssize(values));
    EXPECT_LT(FabricCounters::of_this_process().copied, kSlack);
  });
}

TEST(Rdma, OfManyGroupsSharesOneEndpointWhichSurvivesTheirFailures) {
  run_ranks(2, [](Rank& rank) {
    xfer::Communicator world = rank.connect({{"transport", "fabric"},
                                             {"fabric_provider", fabric_provider()},
                                             {"heartbeat_timeout", "60"}});
    expect_to_work(world);
    const size_t ports = listening_addresses().size();
    std::vector<int> data(kMiB);
    for (int round = 0; round < 4; ++round) {
      xfer::Communicator group = world.create_group({0, 1});
      expect_to_work(group);
      // The one more is for its control links.
      EXPECT_EQ(listening_addresses().size(), ports + 1);
      const std::jthread stop([&] {
        sleep_for_ms(round);
        if (rank.rank() == round % 2) group.abort();
      });
      EXPECT_THAT(error_of([&] {
                    for (;;) group.all_reduce(data);
                  }),
                  is_error(XFER_ABORTED));
      expect_to_work(world);
    }
  });
}

// These need scripts/checks/soft-roce, or other hardware whose NICs are not on loopback.
class RdmaHardware : public testing::Test {
 protected:
  void SetUp() override {
    if (!has_rdma_hardware()) GTEST_SKIP() << "it needs RDMA devices";
  }

  /// With no setting but `config`, as on two hosts.
  static void expect_log(xfer::Config config, const char* transport,
                         const std::function<testing::Matcher<std::string>(int)>& log_of_rank) {
    run_ranks(2, [&](Rank& rank) {
      ::setenv("XFER_LOG", "info", 1);
      testing::internal::CaptureStderr();
      xfer::Communicator comm = rank.connect(
          config.set("host_id", std::to_string(rank.rank())).set("heartbeat_timeout", "60"));
      expect_to_work(comm);
      EXPECT_THAT(testing::internal::GetCapturedStderr(), log_of_rank(rank.rank()));
      EXPECT_STREQ(comm.peer(1 - rank.rank()).transport, transport);
    });
  }

  static std::vector<std::string> nics() {
    std::set<std::string> names;
    for (const auto& entry : std::filesystem::directory_iterator("/sys/class/infiniband"))
      names.insert(entry.path().filename());
    return {names.begin(), names.end()};
  }
};

TEST_F(RdmaHardware, IsTakenWhenTcpIsOnAnotherInterfaceAndEachRankTakesItsOwnNic) {
  ASSERT_GE(nics().size(), 2);
  for (const char* interface : {"", "lo"}) {
    expect_log({{"interface", interface}}, "fabric",
               [](int rank) { return testing::HasSubstr(" on " + nics()[rank] + ","); });
  }
}

TEST_F(RdmaHardware, IsChosenByASetting) {
  expect_log({{"fabric_domain", nics().back()}}, "fabric",
             [](int) { return testing::HasSubstr(" on " + nics().back() + ","); });
}

TEST_F(RdmaHardware, ThatCannotBeUsedDrawsAWarning) {
  expect_log({{"fabric_domain", "none"}}, "tcp", [](int) {
    return testing::ContainsRegex("warn.*RDMA cannot be used.*'none' matches no");
  });
}

}  // namespace
}  // namespace xfer::test
