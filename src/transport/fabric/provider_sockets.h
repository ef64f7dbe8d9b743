#pragma once

#include <sys/types.h>

#include <utility>
#include <vector>

#include "net/address.h"

namespace xfer::impl {

// Workarounds for libfabric's TCP provider, which need its sockets.

/// Closes the sockets that the provider leaks. When its endpoint is closed, the
/// provider (seen in 1.17) leaves open any connection that it has accepted but not yet answered.
class OrphanedSockets {
 public:
  OrphanedSockets() = default;
  OrphanedSockets(const OrphanedSockets&) = delete;
  OrphanedSockets& operator=(const OrphanedSockets&) = delete;
  /// Closes the noted sockets that are still open. All the provider's objects must be closed first.
  ~OrphanedSockets();

  /// Records the sockets at `address`. While the endpoint listens there, they are all its own.
  void note(const Address& address);

 private:
  std::vector<std::pair<int, ino_t>> sockets_;
};

/// Ends the input of the endpoint at `own`: of the sockets that it has accepted, and of those that
/// lead to `peers`. The provider then fails its RDMA reads, at its next progress. If instead its
/// endpoint is closed while a reply has arrived in part, it frees that read twice (seen in 1.17).
void end_input(const Address& own, const std::vector<Address>& peers);

}  // namespace xfer::impl
