// Who may go on, between hosts whose connections are reset, refused and cut.

#include "support/hosts.h"
#include "support/labels.h"
#include "support/working.h"

namespace xfer::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

constexpr const char* kReset = " reject with tcp reset";

Communicator connect(Rank& rank) {
  return rank.connect({{"heartbeat_timeout", "2"}, {"timeout", "20"}, {"staging_size", "1M"}});
}

void expect_failure_and_no_death(Communicator& comm) {
  const Error error = work_until_failure(comm);
  EXPECT_EQ(error.status(), XFER_PEER_FAILED) << error.what();
  EXPECT_THAT(error.what(), Not(HasSubstr("has ended")));
}

void await_error(const Communicator& comm) {
  while (!comm.error()) sleep_for_ms(1);
}

class ResetControlConnection : public testing::TestWithParam<std::vector<int>> {};

INSTANTIATE_TEST_SUITE_P(Between, ResetControlConnection,
                         testing::Values(std::vector{0, 1}, std::vector{0, 0, 1, 1},
                                         std::vector{0, 1, 2, 3}));

LABEL("ResetControlConnection", kWaits);
TEST_P(ResetControlConnection, ThatIsRefusedAgainCallsNoRankDeadAndShrinkKeepsAll) {
  const std::vector<int>& hosts = GetParam();
  run_on_hosts(hosts, [&](Rank& rank) {
    Communicator comm = connect(rank);
    // The reset comes to one end or to both, and to the coordinator or not.
    for (const int victim : {0, rank.size() - 1, 1}) {
      std::set<Flow> control = flows_to((hosts[victim] + 1) % (hosts.back() + 1));
      rank.meet();
      expect_to_work(comm);
      rank.meet();
      // The link would heal, if its new socket were not refused.
      filter_input(std::string("tcp flags & (syn | ack | rst) == syn") + kReset);
      rank.meet();
      if (rank.rank() == victim) filter_input(control.begin()->match() + kReset);
      expect_failure_and_no_death(comm);
      rank.meet();
      clear_filters();
      rank.meet();
      sleep_for_ms(600);  // An end that saw no reset has found the other silent, and dials on.
      comm = comm.shrink();
      ASSERT_EQ(comm.size(), rank.size());
    }
    expect_to_work(comm);
  });
}

LABEL("Quorum", kWaits);

TEST(Quorum, WhereAllBetweenTwoHostsIsResetOnlyTheSideWithTheLowestRankGoesOn) {
  for (const std::set<int>& firewalls : {std::set{0}, std::set{2}, std::set{0, 2}}) {
    run_on_hosts({0, 0, 1, 1}, [&](Rank& rank) {
      Communicator comm = connect(rank);
      expect_to_work(comm);
      rank.meet();
      // The resets themselves pass, as those of a firewall between the hosts would.
      if (firewalls.contains(rank.rank()))
        filter_input(std::string("tcp flags & rst == 0") + kReset);
      rank.meet();
      expect_failure_and_no_death(comm);
      if (rank.rank() < 2) {
        comm = comm.shrink();
        EXPECT_THAT(comm.origin().former_ranks, ElementsAre(0, 1));
        expect_to_work(comm);
      } else {
        const Error error = error_of([&] { comm.shrink(); });
        EXPECT_THAT(error, is_error(XFER_NO_QUORUM, {"without ranks 0 and 1", "exclude"}));
        EXPECT_THAT(error.ranks(), ElementsAre(0, 1));
      }
      rank.meet();
    });
  }
}

TEST(Quorum, AFirewallThatResetsEachConnectionOnceItIsOpenCountsAsACut) {
  run_on_hosts({0, 1}, [](Rank& rank) {
    Communicator comm = connect(rank);
    expect_to_work(comm);
    rank.meet();
    // Admission and the greeting are shorter than the notice of a failure.
    filter_input(std::string("meta l4proto tcp meta length > 125") + kReset);
    rank.meet();
    expect_failure_and_no_death(comm);
    const Error error = error_of([&] { EXPECT_EQ(comm.shrink().size(), 1); });
    if (rank.rank() == 0) {
      EXPECT_THAT(error, is_error(XFER_OK));
    } else {
      // The decision is short too, and so may get through.
      EXPECT_THAT(error.status(), testing::AnyOf(XFER_NO_QUORUM, XFER_EXCLUDED)) << error.what();
    }
    rank.meet();
  });
}

TEST(Quorum, RanksThatAllLackedOneTryAgainOnceTheFirewallIsGone) {
  run_on_hosts({0, 1, 2}, [](Rank& rank) {
    Communicator comm = connect(rank);
    std::vector<int> with_everyone(3);
    comm.all_to_all(with_everyone, with_everyone);
    rank.meet();
    filter_input(std::string("tcp flags & rst == 0") + kReset);
    rank.meet();
    expect_failure_and_no_death(comm);
    EXPECT_THAT(error_of([&] { comm.shrink(); }), is_error(XFER_NO_QUORUM));
    rank.meet();
    if (rank.rank() == 0) return;
    clear_filters();
    EXPECT_THAT(shrink_once_there_is_a_quorum(comm).origin().former_ranks, ElementsAre(1, 2));
  });
}

TEST(Quorum, ADeathWithNoWitnessKeepsItsVoteUntilItIsExcluded) {
  run_on_hosts({0, 1, 2},
               [](Rank& rank) {
                 Communicator comm = connect(rank);
                 expect_to_work(comm);
                 rank.meet();
                 if (rank.rank() < 2) die();
                 expect_failure_and_no_death(comm);
                 EXPECT_THAT(error_of([&] { comm.shrink(); }).ranks(), ElementsAre(0, 1));
                 // For all that this rank knows, the two went on before rank 0 died.
                 const Error error = error_of([&] { comm.shrink({0}); });
                 EXPECT_THAT(error, is_error(XFER_NO_QUORUM));
                 EXPECT_THAT(error.ranks(), ElementsAre(1));
                 comm = comm.shrink({1});
                 EXPECT_THAT(comm.origin().former_ranks, ElementsAre(2));
                 expect_to_work(comm);
               },
               {0, 1});
}

TEST(Quorum, AWitnessOnItsHostTakesTheVoteOfTheDeadOnAllHosts) {
  run_on_hosts({0, 1, 1, 1, 1},
               [](Rank& rank) {
                 Communicator comm = connect(rank);
                 expect_to_work(comm);
                 rank.meet();
                 if (rank.rank() > 0 && rank.rank() < 4) die();
                 work_until_failure(comm);
                 comm = comm.shrink();
                 EXPECT_THAT(comm.origin().former_ranks, ElementsAre(0, 4));
                 expect_to_work(comm);
               },
               {1, 2, 3});
}

// In the ring of links, the coordinator never hears from rank 3. With its vote, the two ranks that
// died unseen would outnumber ranks 1 and 2.
TEST(Quorum, AFarewellCountsOnRanksThatNeverHadToDoWithItsSender) {
  run_on_hosts({0, 1, 2, 3, 4, 5},
               [](Rank& rank) {
                 Communicator comm = connect(rank);
                 rank.meet();
                 if (rank.rank() > 3) die();
                 if (rank.rank() % 3 == 0) return;
                 while (::kill(rank.pid_of(0), 0) == 0 || ::kill(rank.pid_of(3), 0) == 0) {
                   sleep_for_ms(1);
                 }
                 EXPECT_THAT(shrink_once_there_is_a_quorum(comm).origin().former_ranks,
                             ElementsAre(1, 2));
               },
               {4, 5});
}

TEST(Quorum, ARankThatExitsWithItsPartDoneSpoilsNoCallOnAnotherHost) {
  run_on_hosts({0, 1},
               [](Rank& rank) {
                 Communicator comm = connect(rank);
                 std::array value = {rank.rank() + 7};
                 comm.barrier();
                 if (rank.rank() == 0) {
                   comm.send(value, 1);
                   die();
                 }
                 await_error(comm);
                 EXPECT_THAT(comm.error(), testing::Optional(is_error(XFER_PEER_FAILED,
                                                                      {"connection to rank 0"})));
                 comm.recv(value, 0);
                 EXPECT_EQ(value[0], 7);
               },
               {0});
}

}  // namespace
}  // namespace xfer::test
