// What is particular to TCP and libfabric, through the public interface. The other suites run on
// them too; see CMakeLists.txt.

#include <dlfcn.h>
#include <fmt/core.h>
#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <future>
#include <list>
#include <numeric>

#include "support/arrays.h"
#include "support/labels.h"
#include "support/ranks.h"
#include "support/sockets.h"

namespace xfer::test {
namespace {

using testing::ElementsAre;

struct Wire {
  const char* name;
  const char* transport;
  const char* key;
  const char* value;

  Config config() const { return {{"transport", transport}, {key, value}, {"staging_size", "4M"}}; }
};

class Network : public testing::TestWithParam<Wire> {
 protected:
  static void run(int size, const std::function<void(Rank&, Communicator)>& body,
                  const std::set<int>& killed = {}) {
    run_ranks(size, [&](Rank& rank) { body(rank, rank.connect(GetParam().config())); }, killed);
  }
};

INSTANTIATE_TEST_SUITE_P(On, Network,
                         testing::Values(Wire{"tcp", "tcp", "interface", "127.0.0.1"},
                                         Wire{"tcp_ipv6", "tcp", "interface", "::1"},
                                         Wire{"tcp_striped", "tcp", "tcp_connections", "3"},
                                         Wire{"fabric_rxm", "fabric", "fabric_provider",
                                              fabric_provider()},
                                         Wire{"fabric_shm", "fabric", "fabric_provider", "shm"}),
                         [](const auto& each) { return each.param.name; });

std::vector<uint32_t> counting(size_t count, uint32_t first) {
  std::vector<uint32_t> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

TEST_P(Network, CarriesMessagesOfEverySizeBothWaysAtOnce) {
  run(2, [](Rank& rank, Communicator comm) {
    const int peer = 1 - rank.rank();
    for (size_t count = 0; count < 3 * kMiB; count = (count * 7 / 4) + 1) {
      std::vector<uint32_t> found(count);
      comm.send_recv_batch({send_to(peer, counting(count, rank.rank())), recv_from(peer, found)});
      ASSERT_EQ(found, counting(count, peer)) << count;
    }
    EXPECT_STREQ(comm.peer(peer).transport, GetParam().transport);
  });
}

LABEL("Network.ConnectsOnFirstUseAndKeepsItsConnections/tcp_ipv6", kLong);
LABEL("Network.ConnectsOnFirstUseAndKeepsItsConnections/tcp_striped", kLong);
LABEL("Network.ConnectsOnFirstUseAndKeepsItsConnections/fabric_rxm", kLong);
LABEL("Network.ConnectsOnFirstUseAndKeepsItsConnections/fabric_shm", kLong);
TEST_P(Network, ConnectsOnFirstUseAndKeepsItsConnections) {
  run(4, [](Rank& rank, Communicator comm) {
    const int partner = rank.rank() ^ 1;
    std::array<int, 1> token{};
    const auto exchange = [&] {
      comm.send_recv_batch({send_to(partner, std::array{1}), recv_from(partner, token)});
    };
    EXPECT_STREQ(comm.peer(partner).transport, "none");
    rank.meet();
    exchange();
    rank.meet();
    const size_t descriptors = count_descriptors();
    const auto memory = [] {
      const struct mallinfo2 heap = ::mallinfo2();
      return heap.uordblks + heap.hblkhd;
    };
    const size_t before = memory();
    // 100,000 messages among the four.
    for (int i = 0; i < 25000; ++i) exchange();
    EXPECT_LT(memory(), before + (256 * kKiB));
    // A provider may still be closing the spare of two connections that crossed.
    EXPECT_LE(count_descriptors(), descriptors);
    EXPECT_STREQ(comm.peer(rank.rank() ^ 2).transport, "none");
    rank.meet();
  });
}

TEST_P(Network, DeliversWhatARankSentBeforeItLeftWithInputUnread) {
  run(2, [](Rank& rank, Communicator comm) {
    // The root never reads the signatures that rank 1 sends it.
    for (uint32_t call = 0; call < 4; ++call) {
      std::vector<uint32_t> data = counting(150'000, rank.rank() == 0 ? call : 99);
      if (rank.rank() == 1) sleep_for_ms(50);
      comm.broadcast(data, 0);
      ASSERT_EQ(data, counting(150'000, call));
    }
  });
}

TEST_P(Network, SmallSendsNeedNoReceiveAndOutliveTheirCommunicator) {
  run(2, [](Rank& rank, Communicator comm) {
    if (rank.rank() == 0) {
      for (int tag = 0; tag < 60; ++tag) comm.send(counting(100, tag), 1, tag);
      comm = Communicator(nullptr);
    }
    rank.meet();
    for (int tag = 59; rank.rank() == 1 && tag >= 0; --tag) {
      std::vector<uint32_t> found(100);
      comm.recv(found, 0, tag);
      ASSERT_EQ(found, counting(100, tag));
    }
  });
}

LABEL("Network.AStoppedRankIsNamedAtTheTimeout", kWaits);
TEST_P(Network, AStoppedRankIsNamedAtTheTimeout) {
  run_ranks(3, [](Rank& rank) {
    Config config = GetParam().config();
    config.set("heartbeat_timeout", "100");
    Communicator comm = rank.connect(config);
    comm.barrier();
    Communicator hasty =
        comm.create_group({0, 1, 2}, {{"timeout", rank.rank() == 0 ? "3" : "100"}});
    hasty.barrier();
    rank.meet();
    if (rank.rank() == 2) ::raise(SIGSTOP);
    if (rank.rank() != 2) {
      const Error error = error_of([&] { hasty.barrier(); });
      EXPECT_THAT(error, is_error(XFER_TIMED_OUT, {"no answer from rank 2"}));
      EXPECT_THAT(error.ranks(), ElementsAre(2));
      ::kill(rank.pid_of(2), SIGCONT);
    }
    comm.barrier();
  });
}

void wait_until_stopped(pid_t process) {
  for (std::string status; status.find(") T ") == std::string::npos; sleep_for_ms(1)) {
    std::getline(std::ifstream(fmt::format("/proc/{}/stat", process)), status);
  }
}

/// The two ranks run in turns, while the other is stopped. The sender stays stopped after `turns`.
void stop_the_sender_within_a_message(Config config, int turns) {
  config.set("heartbeat_timeout", "1.5");
  const auto body = [&](Rank& rank) {
    Communicator comm = rank.connect(config);
    const pid_t peer = rank.pid_of(1 - rank.rank());
    const auto take_turns = [&](int count) {
      for (int turn = 0; turn < count; ++turn) {
        sleep_for_ms(150);
        wait_until_stopped(peer);
        ::kill(peer, SIGCONT);
        ::raise(SIGSTOP);
      }
    };
    Bytes data(8 * kMiB);
    comm.barrier();
    rank.meet();
    rank.rank() == 0 ? void(::raise(SIGSTOP)) : wait_until_stopped(peer);
    {
      Stream stream;
      comm.broadcast(data, 1, stream);
      take_turns(rank.rank() == 1 ? turns : turns - 1);
      if (rank.rank() == 1) return;
      EXPECT_THAT(error_of([&] { stream.synchronize(), comm.barrier(); }).ranks(), ElementsAre(1));
    }
    comm = Communicator(nullptr);
    ::kill(peer, SIGCONT);
  };
  run_ranks(1, [&](Rank&) {
    // Sockets so small that they take only a part of any large packet.
    if (enter_own_network()) {
      for (const std::string buffer : {"rmem", "wmem"}) {
        std::ofstream("/proc/sys/net/ipv4/tcp_" + buffer) << "4096 16384 16384";
      }
    }
    run_ranks(2, body);
  });
}

LABEL("Network.ASenderThatStopsWithinAMessageIsNamedAndLeftBehind", kWaits);
TEST_P(Network, ASenderThatStopsWithinAMessageIsNamedAndLeftBehind) {
  stop_the_sender_within_a_message(GetParam().config(), 1);
}

// On the fabric, the receiver has asked for the data in its turn, and gets a part of the reply.
LABEL("Network.ASenderThatStopsWithinItsReplyIsNamedAndLeftBehind", kWaits);
TEST_P(Network, ASenderThatStopsWithinItsReplyIsNamedAndLeftBehind) {
  stop_the_sender_within_a_message(GetParam().config(), 2);
}

// With RDMA, a NIC takes messages for a process that does not run.
LABEL("Network.DeliversWhatARankSentAndLeftWhileItsReceiverWasStopped", kWaits);
TEST_P(Network, DeliversWhatARankSentAndLeftWhileItsReceiverWasStopped) {
  constexpr uint32_t kMessages = 50;
  run(2, [](Rank& rank, Communicator comm) {
    std::vector<uint32_t> found(4);
    if (rank.rank() == 0) {
      comm.recv(found, 1);
      ::raise(SIGSTOP);
      for (uint32_t i = 0; i < kMessages; ++i) {
        comm.recv(found, 1);
        ASSERT_EQ(found, counting(4, i));
      }
      return;
    }
    comm.send(found, 0);
    wait_until_stopped(rank.pid_of(0));
    const auto leaving = std::async(std::launch::async, [&] {
      for (uint32_t i = 0; i < kMessages; ++i) comm.send(counting(4, i), 0);
      comm = Communicator(nullptr);
    });
    leaving.wait_for(std::chrono::seconds(1));
    ::kill(rank.pid_of(0), SIGCONT);
  });
}

TEST_P(Network, AFailureReachesRanksThatNeverHadToDoWithItsRank) {
  run(6, [](Rank& rank, Communicator comm) {
    if (rank.rank() == 3) comm.abort();
    while (!comm.error()) sleep_for_ms(1);
    EXPECT_THAT(error_of([&] { comm.barrier(); }), is_error(XFER_ABORTED, {"rank 3"}));
    rank.meet();
  });
}

TEST_P(Network, ARankThatLeftBeforeTheFirstUseIsNamed) {
  run(4, [](Rank& rank, Communicator comm) {
    if (rank.rank() == 2) comm = Communicator(nullptr);
    rank.meet();
    std::array<int, 1> token{};
    if (rank.rank() == 0) {
      const Error error = error_of([&] { comm.recv(token, 2); });
      EXPECT_THAT(error, is_error(XFER_PEER_FAILED, {"rank 2 has gone"}));
      EXPECT_THAT(error.ranks(), ElementsAre(2));
    }
    rank.meet();
  });
}

TEST_P(Network, ListensOnLoopbackAloneAndLeavesTheProcessAsItWas) {
  run_ranks(2, [](Rank& rank) {
    const auto handlers = [] {
      std::vector<void (*)(int)> all;
      for (int signal = 1; signal < 32; ++signal) {
        struct sigaction action{};
        ::sigaction(signal, nullptr, &action);
        all.push_back(action.sa_handler);
      }
      return all;
    };
    const auto before = handlers();
    const size_t descriptors = count_descriptors();
    {
      Communicator comm = rank.connect(GetParam().config());
      comm.barrier();
      EXPECT_THAT(listening_addresses(),
                  testing::Each(testing::MatchesRegex("(127.0.0.1|::1):[0-9]+")));
    }
    EXPECT_EQ(handlers(), before);
    EXPECT_EQ(count_descriptors(), descriptors);
    const bool is_loaded = ::dlopen("libfabric.so.1", RTLD_LAZY | RTLD_NOLOAD) != nullptr;
    EXPECT_EQ(is_loaded, GetParam().transport == std::string_view("fabric"));
  });
}

LABEL("Network.SleepsWhenIdle", kWaits);
TEST_P(Network, SleepsWhenIdle) {
  run(2, [](Rank& rank, Communicator comm) {
    comm.barrier();
    sleep_for_ms(1500);
    const auto wakings = [] {
      rusage usage{};
      ::getrusage(RUSAGE_SELF, &usage);
      return usage.ru_nvcsw;
    };
    const long before = wakings();
    sleep_for_ms(500);
    EXPECT_LT(wakings() - before, 100);
    rank.meet();
  });
}

TEST(Tcp, ListensWithinThePortRangeAndGoesOnPastStrangers) {
  const uint16_t first = free_port();
  run_ranks(3, [&](Rank& rank) {
    const Config config{{"transport", "tcp"},
                        {"port_range", fmt::format("{}-{}", first, first + 40)}};
    Communicator comm = rank.connect(config);
    const std::string address = *listening_addresses().begin();
    const auto port = static_cast<uint16_t>(std::stoi(address.substr(address.find(':') + 1)));
    EXPECT_TRUE(port >= first && port <= first + 40) << port;
    std::list<Stranger> strangers;
    for (int i = 0; i < 300; ++i)
      strangers.emplace_back(port, i % 2 == 0 ? "" : "\xff\xff\xff\xffnoise");
    std::vector<int> sum = {1};
    comm.all_reduce(sum);
    EXPECT_EQ(sum[0], 3);

    const std::string taken = std::to_string(port);
    EXPECT_THAT(error_of([&] { rank.connect({{"transport", "tcp"}, {"port_range", taken}}); }),
                is_error(XFER_SYSTEM_ERROR, {"XFER_PORT_RANGE", taken, "in use"}));
  });
}

TEST(Tcp, AWrongInterfaceFailsAllRanksAndListsTheRightOnes) {
  run_ranks(2, [](Rank& rank) {
    const bool guilty = rank.rank() == 1;
    EXPECT_THAT(error_of([&] {
                  rank.connect({{"transport", "tcp"}, {"interface", guilty ? "nic9" : "l*"}});
                }),
                is_error(guilty ? XFER_INVALID_ARGUMENT : XFER_PEER_FAILED,
                         {"'nic9' matches no", "lo (127.0.0.1)"}));
  });
}

TEST(Fabric, ThatIsAskedForAndMissingIsAnError) {
  run_ranks(2, [](Rank& rank) {
    EXPECT_THAT(
        error_of([&] { rank.connect({{"transport", "fabric"}, {"fabric_provider", "pigeon"}}); }),
        is_error(XFER_UNSUPPORTED, {"no provider 'pigeon'"}));
    Communicator mixed = rank.connect(
        {{"transport", "fabric"}, {"fabric_provider", rank.rank() == 0 ? "shm" : "tcp;ofi_rxm"}});
    EXPECT_THAT(error_of([&] { mixed.barrier(); }),
                is_error(XFER_UNSUPPORTED, {"their fabric providers are"}));
  });
}

TEST(Paths, AreChosenForEachPair) {
  run_ranks(4, [](Rank& rank) {
    // Ranks 0 and 1 share a host, and only rank 3 has no fabric.
    Communicator comm = rank.connect({{"host_id", std::to_string(std::max(rank.rank(), 1))},
                                      {"fabric_provider", rank.rank() < 3 ? "tcp;ofi_rxm" : ""}});
    std::vector<int> ranks(4, rank.rank());
    comm.all_to_all(ranks, ranks);
    EXPECT_THAT(ranks, ElementsAre(0, 1, 2, 3));
    for (int peer = 0; peer < 4; ++peer) {
      const int higher = std::max(peer, rank.rank());
      const char* const far = higher == 3 ? "tcp" : "fabric";
      EXPECT_STREQ(comm.peer(peer).transport, higher < 2 || peer == rank.rank() ? "shm" : far);
    }
  });
}

}  // namespace
}  // namespace xfer::test
