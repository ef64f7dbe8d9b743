// Replicas that are made in the place of lost ones.

#include <csignal>
#include <thread>

#include "store/members.h"
#include "support/labels.h"

namespace xfer::test {
namespace {

using Replicas = OnTransport;
INSTANTIATE_TEST_SUITE_P(On, Replicas, testing::ValuesIn(kTransports), kNameOfTransport);

constexpr int kObjects = 40;

Bytes value_of(int key) { return random_bytes(static_cast<size_t>(key) * key * 50, key); }

void put_all(Store& store) {
  for (int key = 0; key < kObjects; ++key) {
    store.put(std::to_string(key), value_of(key), {.replicas = 2, .pinned = key % 2 == 0});
  }
}

void expect_all(Store& store) {
  for (int key = 0; key < kObjects; ++key) {
    EXPECT_TRUE(get(store, std::to_string(key)) == value_of(key)) << key;
  }
}

LABEL("Replicas.AreMadeAnewWhileTheirHoldersDieOneAtATime", kWaits);
TEST_P(Replicas, AreMadeAnewWhileTheirHoldersDieOneAtATime) {
  constexpr uint64_t kSegment = 4 * kMiB;
  run_ranks(5,
            [](Rank& rank) {
              Store store = join_store(rank, rank.rank() == 0 ? 0 : kSegment, config());
              if (rank.rank() != 0) sleep_for_ms(100'000);
              put_all(store);
              const uint64_t used = store.stats().used_bytes;
              for (uint64_t left = 3; left > 0; --left) {
                kill_process(rank.pid_of(static_cast<int>(left) + 1));
                wait_until([&] {
                  const xfer_store_stats stats = store.stats();
                  return stats.capacity_bytes == left * kSegment &&
                         stats.under_replicated == (left == 1 ? uint64_t{kObjects} : 0);
                });
                EXPECT_EQ(store.stats().used_bytes, left == 1 ? used / 2 : used);
                expect_all(store);
              }
              const Store newcomer(store.address(), {.segment_size = kSegment}, config());
              wait_until([&] { return store.stats().under_replicated == 0; });
              kill_process(rank.pid_of(1));
              expect_all(store);
              EXPECT_EQ(store.stats().losses, 0);
            },
            {1, 2, 3, 4});
}

LABEL("Replication.KeepsObjectsWhoseHoldersLeaveInTurnOrTogether", kThreads);
TEST(Replication, KeepsObjectsWhoseHoldersLeaveInTurnOrTogether) {
  run_ranks(1, [](Rank& rank) {
    Store store = join_store(rank, 0);
    const auto join = [&] {
      return std::make_unique<Store>(store.address(), StoreOptions{.segment_size = 4 * kMiB});
    };
    std::array holders = {join(), join()};
    put_all(store);
    for (int turn = 0; turn < 10; ++turn) {
      std::array leaving = std::exchange(holders, {join(), join()});
      std::jthread other([&] { leaving[0].reset(); });
      if (turn % 2 == 0) other.join();
      leaving[1].reset();
    }
    expect_all(store);
  });
}

TEST(Replication, KeepsObjectsWhoseHolderLeavesJustAfterTheOtherHasDied) {
  run_ranks(2,
            [](Rank& rank) {
              Store store = join_store(rank, rank.rank() == 0 ? 0 : 4 * kMiB);
              if (rank.rank() == 1) sleep_for_ms(100'000);
              std::optional<Store> leaving(std::in_place, store.address(),
                                           StoreOptions{.segment_size = 4 * kMiB});
              put_all(store);
              const Store spare(store.address(), {.segment_size = 4 * kMiB});
              kill_process(rank.pid_of(1));
              wait_until([&] { return store.stats().members == 3; });
              leaving.reset();
              expect_all(store);
            },
            {1});
}

LABEL("Replication.DropsTheSurplusWhenAHolderComesBack", kWaits);
TEST(Replication, DropsTheSurplusWhenAHolderComesBack) {
  run_ranks(4, [](Rank& rank) {
    Store store = join_store(rank, rank.rank() == 0 ? 0 : 4 * kMiB, {{"heartbeat_timeout", "2"}});
    if (rank.rank() == 0) {
      put_all(store);
      const xfer_store_stats before = store.stats();
      stop_process(rank.pid_of(1));
      wait_until(
          [&] { return store.stats().replications > 0 && store.stats().under_replicated == 0; });
      EXPECT_EQ(store.stats().used_bytes, before.used_bytes);
      ::kill(rank.pid_of(1), SIGCONT);
      wait_until([&] { return store.stats().capacity_bytes == before.capacity_bytes; });
      EXPECT_EQ(store.stats().used_bytes, before.used_bytes);
      expect_all(store);
    }
    rank.meet();
  });
}

TEST(Replication, EvictsForAPinnedObjectOrOneThatWasUsedLater) {
  run_ranks(1, [](Rank& rank) {
    Store store = join_store(rank, kMiB);
    const Bytes value(share_of(kMiB, 4));
    std::optional<Store> leaving(std::in_place, store.address(),
                                 StoreOptions{.segment_size = kMiB});
    store.put("cold", value, {.replicas = 2});
    store.put("pinned", value, {.replicas = 2, .pinned = true});
    store.put("hot", value, {.replicas = 2});
    Store full(store.address(), {.segment_size = kMiB});
    for (const char* const key : {"a", "b", "c", "d"}) full.put(key, value);
    get(store, "hot");
    leaving.reset();
    wait_until([&] { return store.stats().replications == 2; });
    EXPECT_THAT(store.keys(), testing::ElementsAre("c", "cold", "d", "hot", "pinned"));
    EXPECT_EQ(store.stats().under_replicated, 1);
  });
}

}  // namespace
}  // namespace xfer::test
