#include "net/sockets.h"

#include <barrier>
#include <future>
#include <thread>

#include "net/message_socket.h"
#include "support/internal.h"
#include "support/labels.h"
#include "support/sockets.h"

namespace xfer::test {
namespace {

impl::Address loopback() {
  return impl::Address::numeric({"127.0.0.1", 0}).value_or(impl::Address());
}

LABEL("Ports", kWaits);

TEST(Ports, ThatAreTakenAtTheSameMomentAllDiffer) {
  constexpr int kRanks = 4;
  const uint16_t first = free_port();
  const impl::PortRange range{first, static_cast<uint16_t>(first + 40)};
  std::barrier together(kRanks);
  std::vector<std::jthread> ranks;
  ranks.reserve(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) {
    ranks.emplace_back([&, rank] {
      const auto opening = rank == 0 ? impl::Listen::kLater : impl::Listen::kNow;
      for (int round = 0; round < 3000; ++round) {
        impl::FileDescriptor socket;
        // Listening fails on a port that another socket listens on.
        const auto open = [&] {
          socket = impl::bind_socket(loopback(), range, opening);
          impl::start_listening(socket);
        };
        EXPECT_THAT(inner_error_of(open), is_error(XFER_OK));
        together.arrive_and_wait();
      }
    });
  }
}

impl::CloseReason::Kind outcome_of_calling(const std::string& host, uint16_t port) {
  impl::EventLoop loop;
  std::promise<impl::CloseReason::Kind> kind;
  const impl::MessageSocket connection(
      loop, impl::Address::numeric({host, port}).value_or(impl::Address()), {},
      {nullptr, nullptr, [&](const impl::CloseReason& closing) { kind.set_value(closing.kind); }});
  loop.start();
  const impl::CloseReason::Kind found = kind.get_future().get();
  loop.stop();
  return found;
}

TEST(Refusal, ByAFirewallIsNotTakenForThatOfAHost) {
  run_ranks(1, [](Rank&) {
    if (!enter_own_network()) GTEST_SKIP() << "making a namespace needs root";
    // NOLINTNEXTLINE(bugprone-command-processor)
    ASSERT_EQ(std::system("PATH=$PATH:/usr/sbin:/sbin nft 'add table inet wall;"
                          "add chain inet wall in { type filter hook input priority 0; };"
                          "add rule inet wall in tcp dport 4001 reject'"),
              0);
    for (const char* const host : {"127.0.0.1", "::1"}) {
      EXPECT_EQ(outcome_of_calling(host, 4000), impl::CloseReason::kRefused) << host;
      EXPECT_EQ(outcome_of_calling(host, 4001), impl::CloseReason::kUnreachable) << host;
    }
  });
}

}  // namespace
}  // namespace xfer::test
