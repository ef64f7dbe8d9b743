#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bootstrap/interfaces.h"
#include "bootstrap/messages.pb.h"
#include "core/descriptor.h"
#include "core/settings.h"
#include "transport/network/liveness_page.h"

namespace xfer::impl {

class FabricEndpoint;

/// Where peers on the network can reach this rank: its listening sockets, and its fabric endpoint
/// if it has one.
struct Site {
  /// `reached_from` is the address by which it reached the rendezvous.
  Site(const Settings& settings, int ranks, bool loopback_suffices,
       const std::optional<Address>& reached_from);
  Site(Site&&) noexcept;
  ~Site();

  std::vector<Descriptor> listeners;
  std::unique_ptr<FabricEndpoint> fabric;
  std::optional<LivenessPage> liveness_page;  ///< Unless the ranks of its host map each other.
  wire::NetworkContact contact;               ///< What to tell the peers.
};

}  // namespace xfer::impl
