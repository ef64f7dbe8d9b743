// What someone on the path between two hosts can read and change.

#include <arpa/inet.h>
#include <linux/if_ether.h>
#include <net/if.h>
#include <netpacket/packet.h>
#include <sys/socket.h>

#include <algorithm>
#include <xfer/store.hpp>
#include <xfer/tensor.hpp>

#include "core/os/file_descriptor.h"
#include "support/hosts.h"
#include "support/labels.h"
#include "support/sockets.h"
#include "support/working.h"

namespace xfer::test {
namespace {

/// Records the packets on the link to the other host.
class Capture {
 public:
  Capture() {
    const int room = 32 << 20;
    EXPECT_EQ(::setsockopt(socket_.get(), SOL_SOCKET, SO_RCVBUFFORCE, &room, sizeof room), 0);
    const sockaddr_ll link{AF_PACKET, htons(ETH_P_ALL), static_cast<int>(::if_nametoindex("eth0"))};
    EXPECT_EQ(::bind(socket_.get(), reinterpret_cast<const sockaddr*>(&link), sizeof link), 0);
  }

  /// Whether `text` is in any packet since the last call.
  bool has_seen(std::string_view text) const {
    std::string packet(1 << 17, '\0');
    bool is_found = false;
    int packets = 0;
    for (ssize_t bytes = 0;
         (bytes = ::recv(socket_.get(), packet.data(), packet.size(), MSG_DONTWAIT)) > 0;
         ++packets) {
      is_found =
          is_found || std::string_view(packet.data(), bytes).find(text) != std::string_view::npos;
    }
    EXPECT_GT(packets, 0);
    return is_found;
  }

 private:
  impl::FileDescriptor socket_{::socket(AF_PACKET, SOCK_RAW, htons(ETH_P_ALL)), "socket"};
};

constexpr std::string_view kPrivate = "a-private-text";

std::vector<uint8_t> private_data() {
  std::vector<uint8_t> data;
  while (data.size() < 20'000) data.insert(data.end(), kPrivate.begin(), kPrivate.end());
  return data;
}

/// The value of XFER_ENCRYPTION on each of two hosts.
class Eavesdropper : public testing::TestWithParam<std::array<const char*, 2>> {};

INSTANTIATE_TEST_SUITE_P(With, Eavesdropper,
                         testing::Values(std::array{"auto", "auto"}, std::array{"off", "auto"},
                                         std::array{"auto", "off"}, std::array{"off", "off"}),
                         [](const auto& each) {
                           return std::string(each.param[0]) + "_" + each.param[1];
                         });

TEST_P(Eavesdropper, ReadsNothingUnlessBothEndsHaveTurnedEncryptionOff) {
  run_on_hosts({0, 1}, [](Rank& rank) {
    const Capture capture;
    const auto expect_privacy = [&](const char* what) {
      rank.meet();
      EXPECT_EQ(capture.has_seen(kPrivate),
                GetParam()[0] == std::string("off") && GetParam()[1] == std::string("off"))
          << what;
      rank.meet();
    };
    Config config{{"encryption", GetParam()[rank.rank()]},
                  {"token", "t"},
                  {"world_size", "2"},
                  {"rank", std::to_string(rank.rank())},
                  {"rendezvous", "10.79.0.1"}};
    config.set("host_id", std::string(kPrivate));
    rank.meet();
    Communicator comm = init(config);
    expect_privacy("start-up");

    std::vector<uint8_t> data = private_data();
    comm.broadcast(data, 0);
    expect_privacy("a collective");
    rank.rank() == 0 ? comm.send(data, 1) : comm.recv(data, 0);
    expect_privacy("a send");

    Endpoint endpoint("0.0.0.0", config);
    const xfer_handle handle = broadcast(rank, endpoint.expose(Tensor(data)));
    if (rank.rank() == 1) endpoint.attach(handle).clone(data);
    expect_privacy("one-sided access");

    Store store("10.79.0.1:4000",
                {.segment_size = rank.rank() == 0 ? 4U << 20 : 0, .serve = rank.rank() == 0},
                config);
    rank.meet();
    if (rank.rank() == 1) store.put("key", data);
    expect_privacy("an object");
    if (rank.rank() == 1) store.remove(std::string(kPrivate));
    expect_privacy("a key");
    EXPECT_EQ(data, private_data());
  });
}

LABEL("Tampering", kWaits);

TEST(Tampering, NeverReachesAResultAndTheJobGoesOn) {
  for (const char* encryption : {"off", "auto"}) {
    run_on_hosts({0, 1}, [&](Rank& rank) {
      Communicator comm = rank.connect({{"encryption", encryption}});
      const std::set<Flow> control = flows_to(1 - rank.rank());
      rank.meet();
      expect_to_work(comm);
      // A virtual link checks no checksum.
      for (const Flow& flow : flows_to(1 - rank.rank(), control)) {
        filter_input(flow.match() + " meta length > 1000 @th,4096,32 set 0x40404040");
      }
      rank.meet();
      std::vector<float> zeros(1000);
      comm.all_reduce(zeros);
      EXPECT_EQ(zeros == std::vector<float>(1000), encryption == std::string("auto"));
      rank.meet();
    });
  }
}

TEST(Tls, TurnsAwayARankWithAnotherToken) {
  const std::string place = "127.0.0.1:" + std::to_string(free_port());
  run_ranks(3,
            [&](Rank& rank) {
              const bool is_stranger = rank.rank() == 2;
              const Config config{
                  {"encryption", "required"}, {"token", is_stranger ? "other" : "ours"},
                  {"world_size", "2"},        {"rank", rank.rank() == 0 ? "0" : "1"},
                  {"rendezvous", place},      {"transport", "tcp"}};
              if (is_stranger) {
                EXPECT_THAT(error_of([&] { init(config); }).what(),
                            testing::HasSubstr("XFER_TOKEN must be the same"));
                ::raise(SIGKILL);
              }
              while (rank.rank() == 1 && ::kill(rank.pid_of(2), 0) == 0) sleep_for_ms(1);
              Communicator comm = init(config);
              expect_to_work(comm);
            },
            {2});
}

TEST(Tls, ThatIsRequiredRulesOutTheFabric) {
  run_ranks(2, [](Rank& rank) {
    Config config{{"encryption", "required"},
                  {"fabric_provider", fabric_provider()},
                  {"host_id", std::to_string(rank.rank())}};
    Communicator comm = rank.connect(config);
    expect_to_work(comm);
    EXPECT_STREQ(comm.peer(1 - rank.rank()).transport, "tcp");
    EXPECT_THAT(error_of([&] { rank.connect(config.set("transport", "fabric")); }),
                is_error(XFER_INVALID_ARGUMENT, {"XFER_ENCRYPTION is required"}));
  });
}

}  // namespace
}  // namespace xfer::test
