// One-sided access by RDMA, and over connections that break.

#include <algorithm>
#include <csignal>
#include <cstring>
#include <random>

#include "support/labels.h"
#include "support/sockets.h"
#include "tensor/endpoint.h"
#include "tensor/operations.h"
#include "tensor/peers.h"
#include "transport/fabric/endpoint.h"

namespace xfer::test {
namespace {

Config on_the_fabric() {
  ::setenv("FI_OFI_RXM_MSG_RX_SIZE", "128", 1);
  return {
      {"transport", "fabric"}, {"fabric_provider", fabric_provider()}, {"heartbeat_timeout", "30"}};
}

std::array<xfer_piece, 1> all_of(std::span<const std::byte> bytes) {
  return {{{0, 0, bytes.size()}}};
}

bool is_only(std::span<const std::byte> bytes, int value) {
  return bytes[0] == static_cast<std::byte>(value) &&
         std::memcmp(bytes.data(), &bytes[1], bytes.size() - 1) == 0;
}

// It uses the library's internals, for its counters.
TEST(OneSidedRdma, OfRegisteredMemoryIsCopiedByNoProcessorAndLeavesTheTargetOut) {
  run_ranks(2, [](Rank& rank) {
    constexpr size_t kBytes = 16 * kMiB;
    impl::Config config;
    config.set("transport", "fabric");
    config.set("fabric_provider", fabric_provider());
    config.set("heartbeat_timeout", "30");
    impl::tensor::Endpoint endpoint(config.resolve(), "");
    const auto own = impl::tensor::Tensor::allocate(XFER_UINT8, {kBytes}, XFER_HOST);
    const std::span bytes(own.memory().data, kBytes);
    std::memset(bytes.data(), rank.rank() + 1, kBytes);
    std::array<char, sizeof(xfer_handle)> handle{};
    endpoint.expose(own, true).copy(handle.data(), handle.size());
    handle = broadcast(rank, handle);

    const impl::FabricCounters& counters = impl::FabricCounters::of_this_process();
    if (rank.rank() == 1) {
      const impl::tensor::Tensor remote = endpoint.attach({handle.data(), handle.size()});
      if (has_rdma_hardware()) stop_process(rank.pid_of(0));
      impl::tensor::Batch(remote, false, own.memory(), all_of(bytes)).post({}).wait();
      EXPECT_TRUE(is_only(bytes, 1));
      std::memset(bytes.data(), 3, kBytes);
      impl::tensor::Batch(remote, true, own.memory(), all_of(bytes)).post({}).wait();
      ::kill(rank.pid_of(0), SIGCONT);
    }
    rank.meet();
    EXPECT_TRUE(is_only(bytes, 3));
    EXPECT_EQ(counters.copied, 0);
    EXPECT_EQ(counters.in_place, rank.rank() == 1 ? 2 * kBytes : 0);
  });
}

TEST(OneSidedRdma, OfAStoppedInitiatorEndsWithARevocationAndOtherHandlesGoOn) {
  run_ranks(2, [](Rank& rank) {
    Endpoint endpoint("", on_the_fabric());
    Buffer<std::byte> memory(8 * kMiB);
    Buffer<std::byte> other(kMiB);
    std::ranges::fill(memory, std::byte{1});
    std::ranges::fill(other, static_cast<std::byte>(rank.rank() + 4));
    const xfer_handle handle = broadcast(rank, endpoint.expose(Tensor(memory), true));
    const xfer_handle other_handle = broadcast(rank, endpoint.expose(Tensor(other)));
    if (rank.rank() == 0) {
      ASSERT_TRUE(endpoint.notification(60));
      stop_process(rank.pid_of(1));
      endpoint.revoke(handle, 0);
      std::ranges::fill(memory, std::byte{2});
      ::kill(rank.pid_of(1), SIGCONT);
    } else {
      const Tensor remote = endpoint.attach(handle);
      const Tensor other_remote = endpoint.attach(other_handle);
      remote.write(memory, all_of(memory), {.notification = ""});
      EXPECT_THAT(error_of([&] {
                    for (;;) remote.write(memory, all_of(memory));
                  }),
                  is_error(XFER_REVOKED));
      other_remote.clone(other);
    }
    rank.meet();
    EXPECT_TRUE(is_only(other, 4));
    EXPECT_TRUE(is_only(memory, rank.rank() == 0 ? 2 : 1));
  });
}

TEST(OneSidedRdma, ThatIsCancelledLandsNoMoreOnceThatIsConfirmed) {
  run_ranks(2, [](Rank& rank) {
    Endpoint endpoint("", on_the_fabric());
    Buffer<std::byte> memory(32 * kMiB);
    std::ranges::fill(memory, std::byte{1});
    const xfer_handle handle = broadcast(rank, endpoint.expose(Tensor(memory), true));
    std::optional<Tensor> remote;
    if (rank.rank() == 1) {
      remote = endpoint.attach(handle);
      stop_process(rank.pid_of(0));
      Request write;
      remote->write(memory, all_of(memory), {.request = &write});
      write.wait_for(0.01);
      // A NIC completes the writes for a target that is stopped.
      EXPECT_THAT(error_of([&] { write.cancel(0.05); }),
                  is_error(has_rdma_hardware() ? XFER_OK : XFER_IN_DOUBT));
      ::kill(rank.pid_of(0), SIGCONT);
      write.cancel(60);
    }
    rank.meet();
    std::ranges::fill(memory, static_cast<std::byte>(rank.rank() + 2));
    rank.meet();
    if (remote) remote->clone(memory);
    rank.meet();
    EXPECT_TRUE(is_only(memory, 2));
  });
}

using Resets = OnTransport;
INSTANTIATE_TEST_SUITE_P(On, Resets, testing::Values("tcp", "fabric"), kNameOfTransport);

TEST_P(Resets, NeitherLoseNorRepeatAWriteAnAdditionOrANotification) {
  run_ranks(2, [](Rank& rank) {
    constexpr int kRounds = 60;
    Endpoint endpoint("", config().set("heartbeat_timeout", "5"));
    Buffer<std::byte> memory(kMiB);
    std::vector<int32_t> sums(50'000);
    const xfer_handle memory_handle = broadcast(rank, endpoint.expose(Tensor(memory), true));
    const xfer_handle sums_handle = broadcast(rank, endpoint.expose(Tensor(sums), true));
    std::mt19937 random(rank.rank());
    const auto reset_one = [&] {
      const std::vector<int> sockets = connected_sockets();
      if (!sockets.empty() && random() % 4 == 0)
        reset_connection(sockets[random() % sockets.size()]);
    };
    if (rank.rank() == 0) {
      for (int round = 0; round < kRounds; ++round) {
        ASSERT_EQ(endpoint.notification(60), std::to_string(round));
        reset_one();
      }
      rank.meet();
      EXPECT_THAT(sums, testing::Each(kRounds));
      EXPECT_EQ(endpoint.notification(0), std::nullopt);
      return;
    }
    const Tensor remote = endpoint.attach(memory_handle);
    const Tensor remote_sums = endpoint.attach(sums_handle).reshape({1, sums.size()});
    std::ranges::fill(sums, 1);
    const std::array row = {int32_t{0}};
    Bytes got(memory.size());
    for (int round = 0; round < kRounds; ++round) {
      std::ranges::fill(memory, static_cast<std::byte>(round));
      const std::string text = std::to_string(round);
      std::array<Request, 2> requests;
      remote_sums.index_put({Tensor(row)}, Tensor(sums), true,
                            {.request = requests.data(), .notification = text});
      remote.write(memory, all_of(memory), {.request = &requests[1]});
      reset_one();
      remote.clone(got);
      for (Request& request : requests) request.wait();
      ASSERT_TRUE(is_only(got, round));
    }
    rank.meet();
  });
}

}  // namespace
}  // namespace xfer::test
