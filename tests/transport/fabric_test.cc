#include "support/ranks.h"
#include "support/sockets.h"
#include "transport/fabric/fabric_connection.h"

namespace xfer::test {
namespace {

using namespace impl;

/// One end starts to connect, and the other makes so many steps of progress.
void close_while_connecting(int steps) {
  Settings settings = impl::Config().resolve();
  settings.fabric_provider = "tcp;ofi_rxm";
  const FabricRequest request{settings, choose_interfaces("", true, std::nullopt)};
  Doorbell doorbell;
  FabricConnection in(FabricEndpoint::open(request), {&doorbell}, [] {});
  FabricConnection out(FabricEndpoint::open(request), {&doorbell}, [] {});
  out.connect(in.contact());
  std::byte byte{};
  const BufferView piece{&byte, 1};
  // The loop would make the other end's steps.
  EventLoop loop;
  loop.call([&] {
    out.write({&piece, 1});
    for (int step = 0; step < steps; ++step) in.read({&piece, 1});
    out.fence();
    in.fence();
  });
}

TEST(Fabric, LeavesNoSocketIfItIsClosedWhileAPeerConnects) {
  run_ranks(1, [](Rank&) {
    close_while_connecting(0);
    const size_t descriptors = count_descriptors();
    for (int steps = 1; steps < 4; ++steps) close_while_connecting(steps);
    EXPECT_EQ(count_descriptors(), descriptors);
  });
}

}  // namespace
}  // namespace xfer::test
