// Members of a job that send what no release does. The fuzz targets go on from here.

#include <future>

#include "comm/recovery/reconfiguration.h"
#include "net/acceptor.h"
#include "support/inner_ranks.h"
#include "support/labels.h"
#include "support/sockets.h"
#include "transport/transport.pb.h"

namespace xfer::test {
namespace {

using namespace impl;
using testing::ElementsAre;

const impl::Error& await_failure(const impl::Communicator& comm) {
  while (comm.failure() == nullptr) sleep_for_ms(1);
  return *comm.failure();
}

LABEL("BadPeer", kAnyTransport);

TEST(BadPeer, ThatSendsAMalformedNoticeIsNamed) {
  wire::ControlMessage of_nobody;
  of_nobody.mutable_death()->set_rank(2);
  for (const std::string& control :
       {std::string("\xff\xff"), std::string(), of_nobody.SerializeAsString()}) {
    run_ranks(2, [&](Rank& rank) {
      const auto comm = connect_inner(rank);
      if (rank.rank() == 1) {
        comm->transport().send_control(0, control);
      } else {
        EXPECT_STREQ(await_failure(*comm).what(), "rank 1 sent a malformed notice");
      }
      rank.meet();
    });
  }
}

TEST(BadPeer, CannotBlameRanksThatDoNotExistOrReportSuccessAsAFailure) {
  run_ranks(2, [](Rank& rank) {
    const auto comm = connect_inner(rank);
    wire::ControlMessage control;
    for (const int blamed : {-1, 1, 2, 1 << 30})
      control.mutable_failed()->mutable_failure()->add_ranks(blamed);
    if (rank.rank() == 1) {
      comm->transport().send_control(0, control.SerializeAsString());
    } else {
      EXPECT_EQ(await_failure(*comm).status(), XFER_PEER_FAILED);
      EXPECT_THAT(await_failure(*comm).ranks(), ElementsAre(1));
    }
    rank.meet();
  });
}

TEST(BadPeer, CannotNameASuccessorThatIsNone) {
  run_ranks(2, [](Rank& rank) {
    const auto comm = connect_inner(rank);
    wire::ControlMessage control;
    control.set_decision(0);
    comm->transport().send_control(1 - rank.rank(), control.SerializeAsString());
    EXPECT_EQ(Reconfiguration(*comm).shrink()->size(), 2);
  });
}

/// Calls this process's own listener with the job's secret, sends the messages, and waits to be
/// hung up on.
void call_self(const impl::Communicator& comm, const std::vector<std::string>& messages) {
  EventLoop loop;
  std::promise<void> closed;
  std::optional<MessageSocket> connection;
  connection.emplace(
      loop, Address::numeric(parse_host_port(*listening_addresses().begin())).value_or(Address()),
      Credentials{comm.setup().secret},
      MessageSocket::Events{[&] {
                              for (const std::string& each : messages) connection->send(each);
                            },
                            [](const std::string&) {},
                            [&](const CloseReason&) { closed.set_value(); }, kMiB});
  loop.start();
  EXPECT_EQ(closed.get_future().wait_for(std::chrono::seconds(60)), std::future_status::ready);
  loop.stop();
}

std::string hello(int from, int to, std::optional<std::pair<uint32_t, uint32_t>> data = {}) {
  wire::Hello message;
  message.set_from(from);
  message.set_to(to);
  if (data) {
    message.mutable_data()->set_lane(data->first);
    message.mutable_data()->set_generation(1);
    message.mutable_data()->set_index(data->second);
  }
  return message.SerializeAsString();
}

TEST(BadCaller, WithIdsOutOfRangeOrTooLongAFrameIsHungUpOnAndTheJobGoesOn) {
  run_ranks(2, [](Rank& rank) {
    const auto comm = connect_inner(rank, {{"transport", "tcp"}, {"interface", "127.0.0.1"}});
    const int self = rank.rank();
    for (const std::string& first :
         {hello(-1, self), hello(2, self), hello(self, self), hello(1 - self, 7),
          hello(1 - self, self, {{2, 0}}), hello(1 - self, self, {{0, 1 << 30}}),
          std::string("\xff\xff"), std::string(Acceptor::kMaxFirstMessage + 1, 'x')}) {
      call_self(*comm, {first});
    }
    std::array sum = {1};
    sum_inner(*comm, sum);
    EXPECT_EQ(sum[0], 2);
  });
}

TEST(BadCaller, ThatSpoilsAControlConnectionIsNamedAfterItsWrongIdsWereIgnored) {
  for (const std::string& last : {std::string("\xff\xff"), std::string(8 * kKiB, 'x')}) {
    run_ranks(4, [&](Rank& rank) {
      const auto comm = connect_inner(rank, {{"transport", "tcp"}, {"interface", "127.0.0.1"}});
      std::array<wire::LinkMessage, 3> wrong;
      wrong[0].mutable_open()->set_generation(1);
      wrong[1].mutable_probe_result()->set_generation(1);
      wrong[1].add_statuses()->set_lane(9);
      for (wire::LinkMessage& each : wrong) each.set_lane(9);
      wire::RankMessage flood;
      flood.mutable_flood()->set_origin(4);
      flood.mutable_flood()->set_sequence(1);
      wrong[2].set_body(flood.SerializeAsString());
      // Ranks 0 and 2 are not connected yet.
      if (rank.rank() == 0) {
        call_self(*comm, {hello(2, 0), wrong[0].SerializeAsString(), wrong[1].SerializeAsString(),
                          wrong[2].SerializeAsString(), last});
      }
      EXPECT_STREQ(await_failure(*comm).what(), "the connection to rank 2 has broken");
      rank.meet();
    });
  }
}

}  // namespace
}  // namespace xfer::test
