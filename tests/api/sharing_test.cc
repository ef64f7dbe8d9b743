// What the communicators of a process share: its threads and its staging pool.

#include <algorithm>
#include <numeric>

#include "core/sizes.h"
#include "support/labels.h"
#include "support/ranks.h"

namespace xfer::test {
namespace {

using impl::kMiB;

std::vector<Communicator> make_groups(Communicator& world, int count) {
  std::vector<int> everyone(world.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  std::vector<Communicator> groups;
  groups.reserve(count);
  while (std::ssize(groups) < count) groups.push_back(world.create_group(everyone));
  return groups;
}

/// It counts a page that both ranks map for each of them.
size_t shared_memory() { return proc_bytes("status", "RssShmem"); }

TEST(Sharing, ThreadsGrowNeitherWithGroupsNorWithPendingCalls) {
  run_ranks(2, [](Rank& rank) {
    constexpr int kGroups = 200;
    constexpr int kReceives = 5000;
    Communicator world = rank.connect();
    std::vector<Communicator> groups = make_groups(world, kGroups);
    std::vector<std::array<int, 1>> sums(kGroups, {1});
    std::vector<std::array<int, 1>> messages(kReceives);
    std::vector<Request> requests;

    // Rank 1 comes later, and takes everything in the opposite order.
    if (rank.rank() == 1) rank.meet();
    for (int i = 0; i < kGroups; ++i) {
      const int group = rank.rank() == 0 ? i : kGroups - 1 - i;
      groups[group].all_reduce(sums[group], sums[group], XFER_SUM, requests.emplace_back());
    }
    for (int tag = 0; tag < kReceives; ++tag) {
      if (rank.rank() == 0) requests.push_back(world.irecv(messages[tag], 1, tag));
      if (rank.rank() == 1) world.send(std::array{kReceives - 1 - tag}, 0, kReceives - 1 - tag);
    }
    EXPECT_THAT(library_threads(), testing::UnorderedElementsAre("xfer-events", "xfer-progress"));
    if (rank.rank() == 0) rank.meet();

    for (Request& request : requests) request.wait();
    EXPECT_THAT(sums, testing::Each(std::array{2}));
    for (int tag = 0; rank.rank() == 0 && tag < kReceives; ++tag) ASSERT_EQ(messages[tag][0], tag);
  });
}

TEST(Sharing, AGroupTakesUnderAMebibyteAndLargeCallsShareTheirStaging) {
  run_ranks(2, [](Rank& rank) {
    constexpr int kGroups = 20;
    Communicator world = rank.connect(Config().set("host_ipc", "false"));
    const size_t before = shared_memory();
    std::vector<Communicator> groups = make_groups(world, kGroups);
    std::vector<int> small(1000);
    std::vector<int> received(small.size());
    const int peer = 1 - rank.rank();
    for (Communicator& group : groups) {
      for (int i = 0; i < 100; ++i) {
        group.all_reduce(small, small);
        group.send_recv_batch({send_to(peer, small), recv_from(peer, received)});
      }
    }
    const size_t after_small = shared_memory();
    EXPECT_LT(after_small - before, kGroups * kMiB);

    // Each group maps the same few blocks anew, so count each page once.
    const size_t before_large = proc_bytes("smaps_rollup", "Pss_Shmem");
    std::vector<int> large(kMiB);
    for (Communicator& group : groups) {
      std::ranges::fill(large, 1);
      group.all_reduce(large, large);
      ASSERT_EQ(std::ranges::count(large, 2), std::ssize(large));
      rank.meet();
    }
    EXPECT_LT(proc_bytes("smaps_rollup", "Pss_Shmem"), before_large + (8 * kMiB));
    rank.meet();  // A page that the peer has unmapped would count in full.
  });
}

LABEL("Sharing.StagingIsNotReusedWhileAPeerHasYetToReadIt", kWaits);
TEST(Sharing, StagingIsNotReusedWhileAPeerHasYetToReadIt) {
  run_ranks(2, [](Rank& rank) {
    Communicator world = rank.connect(Config().set("host_ipc", "false"));
    std::vector<Communicator> groups = make_groups(world, 3);
    if (rank.rank() == 1) rank.meet();
    for (int number = 0; number < 3; ++number) {
      // The root is done once it has staged its data, and even destroys the group.
      Communicator group = std::move(groups[number]);
      std::vector<int> values(50'000, rank.rank() == 0 ? number : -1);
      group.broadcast(values, values, 0);
      EXPECT_EQ(values, std::vector(50'000, number));
    }
    if (rank.rank() == 0) rank.meet();
  });
}

LABEL("Sharing.AStalledOrFailedGroupHoldsUpNoOther", kAnyTransport | kThreads | kWaits);
TEST(Sharing, AStalledOrFailedGroupHoldsUpNoOther) {
  run_ranks(2, [](Rank& rank) {
    Communicator world = rank.connect(Config().set("host_ipc", "false"));
    std::vector<Communicator> groups = make_groups(world, 2);
    std::vector<int> unread(4 * kMiB);
    Request stalled;
    if (rank.rank() == 0) groups[0].broadcast(unread, unread, 0, stalled);
    for (const bool aborts : {false, true}) {
      if (aborts && rank.rank() == 1) groups[0].abort();
      std::vector<int> values(kMiB, 1);
      Request request;
      groups[1].all_reduce(values, values, XFER_SUM, request);
      while (!request.test()) sleep_for_ms(1);
      EXPECT_EQ(std::ranges::count(values, 2), std::ssize(values));
      rank.meet();
    }
    if (rank.rank() == 0) {
      EXPECT_THAT(error_of([&] { stalled.wait(); }), is_error(XFER_ABORTED, {"rank 1"}));
    }
  });
}

}  // namespace
}  // namespace xfer::test
