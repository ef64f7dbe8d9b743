#include "support/ranks.h"
#include "support/sockets.h"
#include "transport/fabric/fabric_stream.h"

namespace xfer::test {
namespace {

using namespace impl;

/// One end starts to connect, and the other makes so many steps of progress.
void close_while_connecting(int steps) {
  const std::vector<NetworkInterface> loopback = choose_interfaces("", true, std::nullopt);
  Doorbell doorbell;
  FabricEndpoint caller("tcp;ofi_rxm", loopback, 1);
  FabricEndpoint called("tcp;ofi_rxm", loopback, 1);
  FabricStream out(caller, {&doorbell});
  FabricStream in(called, {&doorbell});
  out.connect(called.address(), in.ring());
  char byte = 0;
  const iovec piece{&byte, 1};
  out.write({&piece, 1});
  for (int step = 0; step < steps; ++step) in.read({&piece, 1});
  caller.close();
  called.close();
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
