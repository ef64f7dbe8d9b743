#pragma once

#include <optional>
#include <vector>

#include "core/os/file_descriptor.h"
#include "core/settings.h"
#include "transport/link/link_setup.h"
#include "transport/network/liveness_page.h"
#include "transport/transport.pb.h"

namespace xfer::impl {

/// Where peers on the network can reach this rank: its listening sockets, and the process's fabric
/// endpoint if it has one.
struct LocalEndpoint {
  /// What decides this rank's interfaces and its NIC.
  struct Placement {
    bool loopback_suffices = false;
    /// The local address from which this rank reached the rendezvous server.
    std::optional<Address> reached_from;
    int device = 0;
    int local_rank = 0;
  };

  LocalEndpoint(const Settings& settings, const Placement& placement);

  std::shared_ptr<Worker> worker = Worker::of_this_process();
  std::vector<FileDescriptor> listeners;
  FabricAccess fabric;
  std::optional<LivenessPage> liveness_page;  ///< Absent if the host's ranks may share memory.
  wire::NetworkContact contact;               ///< Published to the peers.
};

}  // namespace xfer::impl
