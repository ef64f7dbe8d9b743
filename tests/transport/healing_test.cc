// Connections between hosts that are reset or stop moving. A wait that only the timeout ends shows
// as XFER_TIMED_OUT.

#include <fmt/core.h>
#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <thread>
#include <xfer/tensor.hpp>

#include "support/hosts.h"
#include "support/labels.h"
#include "support/sockets.h"
#include "support/working.h"

namespace xfer::test {
namespace {

Communicator connect(Rank& rank) {
  return rank.connect({{"heartbeat_timeout", "2"}, {"timeout", "20"}, {"staging_size", "4M"}});
}

/// Has `first_use` make the data's connections between hosts 0 and 1. From then on, the host of
/// rank `victim` gives what comes on those the `verdict`. With `for_good`, it drops new connections
/// too.
void spoil_data(Rank& rank, int victim, const std::string& verdict, bool for_good,
                const std::function<void()>& first_use) {
  const std::set<Flow> control = flows_to(1 - victim);
  rank.meet();
  first_use();
  rank.meet();
  if (rank.rank() == victim) {
    const std::set<Flow> data = flows_to(1 - victim, control);
    EXPECT_FALSE(data.empty());
    for (const Flow& flow : data) filter_input(flow.match() + " " + verdict);
    if (for_good) filter_input("tcp flags & syn == syn drop");
  }
  rank.meet();
}

void pass_token(Communicator& comm) {
  std::array token = {1};
  comm.rank() == 0 ? comm.send(token, 1) : comm.recv(token, 0);
}

class SpoiltData : public testing::TestWithParam<const char*> {};

INSTANTIATE_TEST_SUITE_P(By, SpoiltData, testing::Values("drop", "reject with tcp reset"));

LABEL("SpoiltData", kAlsoOnFabric | kWaits);

TEST_P(SpoiltData, IsReplacedAndTheJobGoesOn) {
  run_on_hosts({0, 1, 1}, [](Rank& rank) {
    Communicator comm = connect(rank);
    spoil_data(rank, 0, GetParam(), false, [&] { expect_to_work(comm); });
    for (int call = 0; call < 3; ++call) expect_to_work(comm);
    EXPECT_FALSE(comm.error());
    rank.meet();
  });
}

TEST_P(SpoiltData, IsSentAgainAfterItsSenderHasReturnedAndEvenWhileThatCloses) {
  run_on_hosts({0, 1}, [](Rank& rank) {
    Communicator comm = connect(rank);
    spoil_data(rank, 1, GetParam(), false, [&] { pass_token(comm); });
    std::array token = {rank.rank() + 5};
    rank.rank() == 0 ? comm.send(token, 1) : comm.recv(token, 0);
    EXPECT_EQ(token[0], 5);
  });
}

TEST_P(SpoiltData, IsSentAgainAsItWasThoughItsSenderHasReusedTheBuffer) {
  run_on_hosts({0, 1}, [](Rank& rank) {
    Communicator comm = connect(rank);
    std::vector<int> data(size_t{1} << 16);
    // The socket's buffer grows, so that the root can return before anything has arrived.
    spoil_data(rank, 1, GetParam(), false, [&] {
      for (int call = 0; call < 50; ++call) comm.broadcast(data, 0);
    });
    for (int value = 1; value <= 3; ++value) {
      std::ranges::fill(data, rank.rank() == 0 ? value : 0);
      comm.broadcast(data, 0);
      EXPECT_EQ(std::ranges::count(data, value), std::ssize(data));
    }
    comm.barrier();
  });
}

TEST_P(SpoiltData, OfAReadIsSentAgainWithoutTheWriteThatFollowedIt) {
  run_on_hosts({0, 1}, [](Rank& rank) {
    Endpoint endpoint("0.0.0.0", {{"heartbeat_timeout", "4"}});
    Buffer<uint8_t> allocated(size_t{1} << 18);
    const std::span<uint8_t> data = allocated;
    std::ranges::fill(data, 1);
    const xfer_handle handle = broadcast(rank, endpoint.expose(Tensor(data), true));
    if (rank.rank() == 1) {
      const Tensor remote = endpoint.attach(handle);
      const std::array all = {xfer_piece{0, 0, data.size()}};
      for (int call = 0; call < 50; ++call) remote.read(data, all);
      for (const Flow& flow : flows_to(0)) filter_input(flow.match() + " " + GetParam());

      std::ranges::fill(data, 0);
      Request read;
      remote.read(data, all, {.request = &read});
      remote.write(std::array<uint8_t, 1>{2}, std::array{xfer_piece{0, 0, 1}});
      read.wait();
      EXPECT_EQ(std::ranges::count(data, 1), std::ssize(data));
    }
    rank.meet();
    EXPECT_EQ(data[0], rank.rank() == 0 ? 2 : 1);
  });
}

TEST_P(SpoiltData, ForGoodEndsTheCollectivesOfAllRanksAndShrinkKeepsThem) {
  run_on_hosts({0, 1, 1}, [](Rank& rank) {
    Communicator comm = connect(rank);
    spoil_data(rank, 0, GetParam(), true, [&] { expect_to_work(comm); });
    const Error error = work_until_failure(comm);
    EXPECT_THAT(error, is_error(XFER_PEER_FAILED, {"connection"}));
    rank.meet();
    if (rank.rank() == 0) clear_filters();
    comm = comm.shrink();
    EXPECT_EQ(comm.size(), 3);
    expect_to_work(comm);
  });
}

TEST_P(SpoiltData, ForGoodEndsAReceiveWhoseSenderNoticesNothing) {
  for (const bool from_any : {false, true}) {
    run_on_hosts({0, 1}, [&](Rank& rank) {
      Communicator comm = connect(rank);
      spoil_data(rank, 1, GetParam(), true, [&] { pass_token(comm); });
      std::array token = {2};
      if (rank.rank() == 0) {
        error_of([&] { comm.send(token, 1); });  // On the fabric, it may find out after all.
      } else if (from_any) {
        EXPECT_THAT(error_of([&] { comm.recv_any(token); }), is_error(XFER_PEER_FAILED));
      } else {
        EXPECT_THAT(error_of([&] { comm.recv(token, 0); }), is_error(XFER_PEER_FAILED));
      }
      rank.meet();
    });
  }
}

LABEL("Stall", kAlsoOnFabric | kSanitizedOnFabric | kWaits);

TEST(Stall, OfTheAcknowledgementsAloneIsFoundInALongBroadcast) {
  for (const bool for_good : {false, true}) {
    run_on_hosts({0, 1}, [&](Rank& rank) {
      Communicator comm = connect(rank);
      spoil_data(rank, 0, "drop", for_good, [&] { comm.barrier(); });
      std::vector<int> data(8 << 20, 1 - rank.rank());
      const Error error = error_of([&] { comm.broadcast(data, 0); });
      EXPECT_THAT(error,
                  for_good ? is_error(XFER_PEER_FAILED, {"stopped moving"}) : is_error(XFER_OK));
      EXPECT_TRUE(for_good || std::ranges::count(data, 1) == std::ssize(data));
    });
  }
}

TEST(Stall, EndsTheDestroyOfARankWhoseLastDataNeverArrives) {
  run_on_hosts({0, 1}, [](Rank& rank) {
    Communicator comm = connect(rank);
    comm.set_timeout(1000);  // Past the meeting's own limit.
    spoil_data(rank, 1, "drop", true, [&] { pass_token(comm); });
    const Error error = error_of([&] { pass_token(comm); });
    if (rank.rank() == 0) {
      comm = Communicator(nullptr);
    } else {
      EXPECT_THAT(error, is_error(XFER_PEER_FAILED));
    }
    rank.meet();
  });
}

TEST(Stall, OfNewConnectionsAloneEndsTheFirstCall) {
  run_on_hosts({0, 1}, [](Rank& rank) {
    Communicator comm = connect(rank);
    filter_input("tcp flags & (syn | ack) == syn drop");
    rank.meet();
    EXPECT_THAT(work_until_failure(comm), is_error(XFER_PEER_FAILED, {"no connection for data"}));
  });
}

TEST(Stall, OfAGroupsFirstConnectionEndsWithItsParent) {
  run_on_hosts({0, 1}, [](Rank& rank) {
    Communicator comm = connect(rank);
    comm.create_group({0, 1});
    rank.meet();
    filter_input("tcp flags & (syn | ack) == syn drop");
    rank.meet();
    const std::jthread watchdog([&] {
      sleep_for_ms(1000);
      if (rank.rank() == 0) comm.abort();
    });
    EXPECT_THAT(error_of([&] { comm.create_group({0, 1}); }), is_error(XFER_ABORTED));
  });
}

TEST(Stall, IsNotSeenInAReaderThatIsLateOrAWriterWithNothingToSay) {
  run_on_hosts({0, 1}, [](Rank& rank) {
    Communicator comm = rank.connect({{"heartbeat_timeout", "1"}});
    std::vector<int> data(4 << 20, rank.rank());
    std::array token = {rank.rank()};
    comm.barrier();
    pass_token(comm);
    // One message lies unread, and another fills the stream.
    if (rank.rank() == 0) comm.send(token, 1);
    if (rank.rank() == 1) sleep_for_ms(2000);
    comm.broadcast(data, 0);
    if (rank.rank() == 1) comm.recv(token, 0);
    if (rank.rank() == 0) sleep_for_ms(2000);
    comm.barrier();
    EXPECT_EQ(data.back() + token[0], 0);
  });
}

TEST(Stall, IsNotSeenByARankThatClosesWithInputUnreadWhileItsReaderIsLate) {
  run_on_hosts({0, 1}, [](Rank& rank) {
    Communicator comm = rank.connect({{"heartbeat_timeout", "1"}, {"timeout", "20"}});
    pass_token(comm);
    std::vector<int> data(128 << 10, 1 - rank.rank());
    std::array never_received = {1};
    if (rank.rank() == 1) comm.send(never_received, 0);
    rank.meet();
    if (rank.rank() == 0) {
      comm.send(data, 1);
    } else {
      sleep_for_ms(2500);
      error_of([&] { comm.send(never_received, 0); });  // A closed socket answers with a reset.
      sleep_for_ms(100);
      comm.recv(data, 0);
      EXPECT_EQ(std::ranges::count(data, 1), std::ssize(data));
    }
  });
}

class SpoiltControl : public testing::TestWithParam<const char*> {};

INSTANTIATE_TEST_SUITE_P(By, SpoiltControl, testing::Values("drop", "reject with tcp reset"));

LABEL("SpoiltControl", kWaits);

TEST_P(SpoiltControl, IsReplacedAndLosesNoNotice) {
  run_on_hosts({0, 1}, [](Rank& rank) {
    Communicator comm = connect(rank);
    const std::set<Flow> control = flows_to(1 - rank.rank());
    rank.meet();
    expect_to_work(comm);
    const std::set<Flow> data = flows_to(1 - rank.rank(), control);
    if (rank.rank() == 0) filter_input(control.begin()->match() + " " + GetParam());
    sleep_for_ms(3000);
    expect_to_work(comm);
    EXPECT_FALSE(comm.error());
    rank.meet();
    for (const Flow& flow : flows_to(1 - rank.rank(), data))
      filter_input(flow.match() + " " + GetParam());
    rank.meet();
    if (rank.rank() == 1) comm.abort();
    while (!comm.error()) sleep_for_ms(1);
    EXPECT_THAT(comm.error(), testing::Optional(is_error(XFER_ABORTED, {"rank 1"})));
    rank.meet();
  });
}

LABEL("Outage", kAlsoOnFabric | kWaits);

// TCP would try again after 3 s, and then only after 6.2 s.
TEST(Outage, OfASecondLessThanTheHeartbeatTimeoutIsSurvived) {
  run_on_hosts({0, 1, 2}, [](Rank& rank) {
    Communicator comm = rank.connect({{"heartbeat_timeout", "4.5"}});
    expect_to_work(comm);
    std::atomic<int> is_over = rank.rank() == 1 ? 0 : 1;
    const std::jthread outage([&] {
      if (rank.rank() != 1) return;
      // The kernel's clock ends it, however busy this machine is.
      drop_all_input_for(std::chrono::milliseconds(3500));
      sleep_for_ms(3500);
      is_over = 1;
    });
    for (std::array all_over = {0}; all_over[0] < 3; comm.all_reduce(all_over)) {
      expect_to_work(comm);
      all_over = {is_over};
      sleep_for_ms(10);
    }
    EXPECT_FALSE(comm.error());
    rank.meet();
  });
}

LABEL("Kill", kAlsoOnFabric);

TEST(Kill, IsNotTakenForAConnectionThatMayHeal) {
  for (const int victim : {0, 1}) {
    run_on_hosts({0, 1},
                 [&](Rank& rank) {
                   Communicator comm =
                       rank.connect({{"heartbeat_timeout", "1000"}, {"timeout", "20"}});
                   expect_to_work(comm);
                   // Not even a refusal comes from the dead rank's host.
                   if (rank.rank() == victim && victim == 1)
                     filter_input("tcp flags & syn == syn drop");
                   pollfd exit{static_cast<int>(::syscall(SYS_pidfd_open, rank.pid_of(victim), 0)),
                               POLLIN, 0};
                   rank.meet();
                   if (rank.rank() == victim) die();
                   // A message that the dying process leaves unread would turn its close into a
                   // reset. With silence after it, that looks like an outage.
                   if (victim == 1) {
                     ASSERT_EQ(::poll(&exit, 1, 20'000), 1);
                   }
                   EXPECT_THAT(work_until_failure(comm),
                               is_error(XFER_PEER_FAILED, {fmt::format("rank {}", victim)}));
                 },
                 {victim});
  }
}

}  // namespace
}  // namespace xfer::test
