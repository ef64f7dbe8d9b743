// The token counts on the ways in that do not need one.

#include "support/ranks.h"

namespace xfer::test {
namespace {

Communicator start_by_root_info(Rank& rank, const Config& config) {
  std::vector<xfer_root_info> all(rank.size());
  const auto own = rank.rank() == 0 ? create_root_info({{"interface", "lo"}}) : xfer_root_info{};
  EXPECT_EQ(Rank::all_gather(&own, all.data(), sizeof own, 100, &rank), XFER_OK);
  return init_root_info(rank.rank(), rank.size(), all[0], config);
}

TEST(Token, MustBeTheSameOnAllRanksOfAnAllGatherOrARootInfo) {
  run_ranks(4, [](Rank& rank) {
    for (const auto& start : std::vector<std::function<Communicator(Rank&, const Config&)>>{
             &Rank::connect, start_by_root_info}) {
      for (const char* const wrong : {"theirs", ""}) {
        const Error error =
            error_of([&] { start(rank, {{"token", rank.rank() == 2 ? wrong : "ours"}}); });
        EXPECT_THAT(error, is_error(XFER_MISMATCH, {"rank 2 has another token", "XFER_TOKEN"}));
        EXPECT_THAT(error.ranks(), testing::ElementsAre(2));
      }
      // On two hosts, and on to a group and a successor, whose secrets follow from this one's.
      Communicator comm = start(rank, {{"token", "ours"},
                                       {"staging_size", "1M"},
                                       {"host_id", std::to_string(rank.rank() / 2)}});
      xfer_comm* part = nullptr;
      check(xfer_comm_split(comm.get(), 0, 0, &part, nullptr));
      std::array sum = {1};
      Communicator(part).all_reduce(sum);
      rank.meet();
      comm.shrink().all_reduce(sum);
      EXPECT_EQ(sum[0], 16);
    }
  });
}

TEST(Token, TakesNoAllGatherOfItsOwn) {
  run_ranks(3, [](Rank& rank) {
    static int rounds = 0;
    const xfer_all_gather_fn counted = [](const void* send, void* recv, size_t bytes,
                                          double timeout, void* context) {
      ++rounds;
      return Rank::all_gather(send, recv, bytes, timeout, context);
    };
    init_all_gather(rank.rank(), 3, counted, &rank, {{"token", "ours"}}).barrier();
    EXPECT_EQ(rounds, 3);
  });
}

}  // namespace
}  // namespace xfer::test
