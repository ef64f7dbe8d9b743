// What a member holds for its peers.

#include <algorithm>
#include <numeric>

#include "store/members.h"
#include "support/labels.h"
#include "support/sockets.h"

namespace xfer::test {
namespace {

/// Puts and gets enough objects to reach about that many holders.
void talk_to_all(Rank& rank, Store& store, int holders) {
  const std::string key = std::to_string(rank.rank());
  for (int i = 0; i < 4 * holders; ++i) {
    const Bytes value = random_bytes(2000, i);
    store.put(key + "/" + std::to_string(i), value, {.replicas = 2});
    ASSERT_EQ(get(store, key + "/" + std::to_string(i), value.size()), value);
  }
}

LABEL("StoreScale", kLong);

TEST(StoreScale, ThreadsGrowWithNeitherPeersNorGroupsNorPendingReceives) {
  constexpr int kPeers = 48;
  run_ranks(kPeers + 1, [](Rank& rank) {
    const Config tcp{{"transport", "tcp"}, {"heartbeat_timeout", "100"}};
    Communicator all = rank.connect({{"heartbeat_timeout", "100"}});
    std::optional<Communicator> pair = all.split(rank.rank() < 2 ? 0 : XFER_NO_COLOR, 0, tcp);
    std::vector<Communicator> groups;
    while (pair && groups.size() < 200) groups.push_back(pair->create_group({0, 1}));
    std::vector<std::array<int, 1>> messages(5000);
    std::vector<Request> receives;
    for (int tag = 0; rank.rank() == 0 && tag < std::ssize(messages); ++tag) {
      receives.push_back(groups[tag % groups.size()].irecv(messages[tag], 1, tag));
    }

    // Rank 0 is an initiator to all the others, and their target.
    Store store = join_store(rank, 2 * kMiB, tcp);
    const size_t sockets = connected_sockets().size();
    rank.meet();
    talk_to_all(rank, store, rank.rank() == 0 ? 2 * kPeers : kPeers / 2);
    rank.meet();
    if (rank.rank() == 0) {
      EXPECT_GE(connected_sockets().size(), sockets + (3 * kPeers));
    }
    EXPECT_THAT(library_threads(), testing::IsSubsetOf({"xfer-events", "xfer-progress"}));
    rank.meet();

    for (int tag = 0; rank.rank() == 1 && tag < std::ssize(messages); ++tag) {
      groups[tag % groups.size()].send(std::array{tag}, 0, tag);
    }
    for (int tag = 0; Request& receive : receives) {
      receive.wait();
      ASSERT_EQ(messages[tag][0], tag);
      ++tag;
    }
    all.barrier();
  });
}

TEST(StoreScale, APeerOnTheFabricTakesNoThreadAndLittleMemory) {
  constexpr int kPeers = 6;
  run_ranks(kPeers + 1, [](Rank& rank) {
    Store store = join_store(rank, 2 * kMiB,
                             {{"transport", "fabric"},
                              {"fabric_provider", fabric_provider()},
                              {"heartbeat_timeout", "100"}});
    const size_t before = proc_bytes("status", "RssAnon");
    rank.meet();
    talk_to_all(rank, store, kPeers);
    rank.meet();
    EXPECT_LT(proc_bytes("status", "RssAnon"), before + (kPeers * 6 * kMiB));
    EXPECT_THAT(library_threads(), testing::IsSubsetOf({"xfer-events", "xfer-progress"}));
    rank.meet();
  });
}

}  // namespace
}  // namespace xfer::test
