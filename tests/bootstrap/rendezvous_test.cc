// Hundreds of ranks as threads, on real sockets.

#include "bootstrap/rendezvous/client.h"

#include <sys/resource.h>

#include <thread>

#include "core/crypto.h"
#include "core/sizes.h"
#include "net/sockets.h"
#include "net/wire.h"
#include "support/internal.h"
#include "support/labels.h"
#include "support/sockets.h"

namespace xfer::test {
namespace {

using namespace impl;
using namespace std::chrono_literals;
using Items = std::vector<std::string>;

constexpr size_t kFanOut = RendezvousServer::kFanOut;
constexpr size_t kItemBytes = 150;
/// For a rank in one round: its admission, and its referral or its requests.
constexpr size_t kOverhead = 200;
constexpr Duration kTimeout = 200s;

Address any_port_of(const char* host) { return Address::numeric({host, 0}).value_or(Address()); }
Address any_local_name() { return Address::local("xfer-test-" + random_name()); }

/// A point, and the ranks that have come to it by each of its doors in turn.
class Job {
 public:
  Job(int size, const std::vector<Address>& places) : meetings(size) {
    rlimit limit{};
    ::getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = limit.rlim_max;
    ::setrlimit(RLIMIT_NOFILE, &limit);
    RendezvousServer::ListenSockets bound;
    for (const Address& place : places) {
      listeners.push_back(Address::of_socket(bound.now.emplace_back(bind_socket(place)).get()));
    }
    server = std::make_unique<RendezvousServer>(std::move(bound), credentials, kTimeout);
    server->abandon();
  }

  int size() const { return static_cast<int>(meetings.size()); }

  /// All from rank `first` on. They have been admitted, and have said nothing.
  void admit(int first = 0, Duration relay_timeout = kTimeout, PortRange ports = {}) {
    for (int rank = first; rank < size(); ++rank) {
      RendezvousClient::Options options{{listeners[rank % listeners.size()]}, credentials, 0};
      options.max_ranks_without_relays = 1;
      options.relay_timeout = relay_timeout;
      meetings[rank] = std::make_unique<RendezvousClient>(rank, size(), std::move(options));
      meetings[rank]->allow_ports(ports);
      while (!meetings[rank]->own_address()) sleep_for_ms(1);
    }
  }

  Items items_of(int round) const {
    Items items;
    for (int rank = 0; rank < size(); ++rank) {
      items.push_back(fmt::format("{:<{}}", fmt::format("{} in {}", rank, round), kItemBytes));
    }
    return items;
  }
  size_t bytes_of_a_round() const { return size() * (kItemBytes + 5); }

  void on_each(const std::function<void(int, RendezvousClient&)>& body) {
    std::vector<std::jthread> threads;
    for (int rank = 0; rank < size(); ++rank) {
      if (!meetings[rank]) continue;
      threads.emplace_back([&, rank] {
        EXPECT_THAT(inner_error_of([&] { body(rank, *meetings[rank]); }), is_error(XFER_OK));
      });
    }
  }

  void gather(const Items& items) {
    on_each([&](int rank, RendezvousClient& rendezvous) {
      EXPECT_TRUE(rendezvous.all_gather(items[rank], kTimeout) == items) << "on rank " << rank;
    });
  }

  Credentials credentials{"ours"};
  std::vector<Address> listeners;
  std::unique_ptr<RendezvousServer> server;
  std::vector<std::unique_ptr<RendezvousClient>> meetings;
};

LABEL("RendezvousClient.OfHundredsCostsThePointAndEachRankAFewCopiesOfTheItems", kWaits);
// There are more than an Acceptor keeps of strangers.
TEST(RendezvousClient, OfHundredsCostsThePointAndEachRankAFewCopiesOfTheItems) {
  Job job(300, {any_port_of("127.0.0.1")});
  job.admit();
  job.gather(job.items_of(1));
  job.gather(job.items_of(2));
  const size_t copies = kFanOut * job.bytes_of_a_round();
  EXPECT_LT(job.server->bytes_sent(), 2 * (copies + (job.size() * kOverhead)));
  uint64_t total = job.server->bytes_sent();
  for (const auto& rendezvous : job.meetings) {
    EXPECT_LT(rendezvous->bytes_sent(), 2 * (copies + (kFanOut * kOverhead)));
    total += rendezvous->bytes_sent();
  }
  EXPECT_GT(total, 2 * job.size() * job.size() * kItemBytes);

  const uint64_t before = job.server->bytes_sent();
  job.gather(Items(job.size(), "alike"));
  EXPECT_LT(job.server->bytes_sent() - before, job.size() * 32);
}

TEST(RendezvousClient, HasATreeForEachWayIn) {
  Job job(120, {any_local_name(), any_port_of("127.0.0.1"), any_port_of("::1")});
  job.admit();
  job.gather(job.items_of(1));
  EXPECT_GT(job.server->bytes_sent(), 3 * kFanOut * job.size() * kItemBytes);
  EXPECT_LT(job.server->bytes_sent(),
            (3 * kFanOut * job.bytes_of_a_round()) + (job.size() * kOverhead));
}

TEST(RendezvousClient, CarriesMoreThanItsSocketsHold) {
  Job job(200, {any_local_name()});
  job.admit();
  for (const int round : {1, 2}) {
    Items items = job.items_of(round);
    for (std::string& item : items) item.resize(OobAllGather::kMaxItem, item.front());
    job.gather(items);
  }
}

TEST(RendezvousClient, RanksThatLeaveAtOnceFirstServeTheirChildren) {
  Job job(100, {any_local_name()});
  job.admit();
  const Items items = job.items_of(1);
  job.on_each([&](int rank, RendezvousClient& rendezvous) {
    EXPECT_TRUE(rendezvous.all_gather(items[rank], kTimeout) == items);
    job.meetings[rank].reset();
  });
  EXPECT_LT(job.server->bytes_sent(),
            (kFanOut * job.bytes_of_a_round()) + (job.size() * 2 * kOverhead));
}

TEST(RendezvousClient, RelaysListenWithinThePortRangeUntilTheSecondRoundHasEnded) {
  Job job(20, {any_port_of("127.0.0.1")});
  // Most ranks find it taken, and do without.
  const uint16_t port = free_port();
  job.admit(0, kTimeout, {port, port});
  job.gather(job.items_of(1));
  EXPECT_THAT(listening_addresses(), testing::ElementsAre(fmt::format("127.0.0.1:{}", port)));
  job.gather(job.items_of(2));
  EXPECT_THAT(listening_addresses(), testing::IsEmpty());
  job.gather(job.items_of(3));
}

enum class Fault : uint8_t { kRefuses, kIsSilent, kDies, kSendsOtherItems };

/// Rank 0, which takes part in the first round and offers a relay that is of no use.
class BadRelay {
 public:
  BadRelay(const Job& job, Fault fault)
      : fault_(fault),
        socket_(bind_socket(any_port_of("127.0.0.1"), {},
                            fault == Fault::kRefuses ? Listen::kLater : Listen::kNow)),
        acceptor_(loop_, job.credentials, std::bind_front(&BadRelay::answer, this)) {
    wire::RendezvousRequest request;
    request.set_size(job.size());
    request.set_item(job.items_of(1).front());
    request.set_relay(Address::of_socket(socket_.get()).text());
    *other_items_.mutable_items() = to_wire(job.items_of(2));
    if (fault >= Fault::kDies) acceptor_.listen(std::move(socket_));
    point_ = std::make_unique<MessageSocket>(
        loop_, job.listeners.front(), job.credentials,
        MessageSocket::Events{[this, request] { point_->send(request.SerializeAsString()); },
                              [](const std::string&) {}, [](const CloseReason&) {}, kMiB});
    loop_.start();
  }
  ~BadRelay() { loop_.stop(); }

 private:
  void answer(std::unique_ptr<MessageSocket> child, const std::string& /*digest*/) {
    if (fault_ == Fault::kDies) {
      point_.reset();
      acceptor_.close();
      return;
    }
    child->set_events({nullptr, nullptr, [](const CloseReason&) {}});
    children_.emplace_back(std::move(child))->send(other_items_.SerializeAsString());
  }

  Fault fault_;
  EventLoop loop_;
  FileDescriptor socket_;
  Acceptor acceptor_;
  wire::RendezvousReply other_items_;
  std::unique_ptr<MessageSocket> point_;
  std::vector<std::unique_ptr<MessageSocket>> children_;
};

LABEL("RendezvousClient.GoesRoundARelayThatRefusesIsSilentOrSendsOtherItems", kWaits);
TEST(RendezvousClient, GoesRoundARelayThatRefusesIsSilentOrSendsOtherItems) {
  for (const Fault fault : {Fault::kRefuses, Fault::kIsSilent, Fault::kSendsOtherItems}) {
    Job job(90, {any_port_of("127.0.0.1")});
    const BadRelay relay(job, fault);
    job.admit(1, fault == Fault::kIsSilent ? 200ms : kTimeout);
    job.gather(job.items_of(1));
    // To its own children but rank 0, and to those of rank 0.
    EXPECT_GT(job.server->bytes_sent(), ((2 * kFanOut) - 1) * job.size() * kItemBytes);
  }
}

TEST(RendezvousClient, ARelayThatDiesSparesTheRoundAndIsNamedInTheNext) {
  Job job(90, {any_port_of("127.0.0.1")});
  const BadRelay relay(job, Fault::kDies);
  job.admit(1);
  job.gather(job.items_of(1));
  job.on_each([](int, RendezvousClient& rendezvous) {
    const xfer::Error error = inner_error_of([&] { rendezvous.all_gather("", kTimeout); });
    EXPECT_THAT(error, is_error(XFER_PEER_FAILED, {"rank 0 has ended"}));
    EXPECT_THAT(error.ranks(), testing::ElementsAre(0));
  });
}

TEST(Items, TravelAsRunsWhoseCountsMustAddUp) {
  const Items items = {"a", "a", "", "", "", "a"};
  wire::Items runs = to_wire(items);
  EXPECT_EQ(runs.items_size(), 3);
  EXPECT_EQ(from_wire(runs, 6), items);
  EXPECT_EQ(from_wire(runs, 5), std::nullopt);
  runs.set_counts(0, UINT32_MAX);
  EXPECT_EQ(from_wire(runs, 3), std::nullopt);
  runs.set_counts(0, 2);
  runs.add_counts(1);
  EXPECT_EQ(from_wire(runs, 7), std::nullopt);
}

}  // namespace
}  // namespace xfer::test
