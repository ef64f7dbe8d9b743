#include "bootstrap/sockets.h"

#include <barrier>
#include <thread>

#include "support/internal.h"
#include "support/sockets.h"

namespace xfer::test {
namespace {

impl::Address loopback() {
  return impl::Address::numeric({"127.0.0.1", 0}).value_or(impl::Address());
}

TEST(Ports, ThatAreTakenAtTheSameMomentAllDiffer) {
  constexpr int kRanks = 4;
  const uint16_t first = free_port();
  const impl::PortRange range{first, static_cast<uint16_t>(first + 40)};
  std::barrier together(kRanks);
  std::vector<std::jthread> ranks;
  ranks.reserve(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) {
    ranks.emplace_back([&, rank] {
      const auto opening = rank == 0 ? impl::Opening::kLater : impl::Opening::kNow;
      for (int round = 0; round < 3000; ++round) {
        impl::Descriptor socket;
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

}  // namespace
}  // namespace xfer::test
