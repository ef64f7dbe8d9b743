#pragma once

#include <memory>
#include <string>
#include <vector>

#include "bootstrap/interfaces.h"
#include "bootstrap/messages.pb.h"
#include "core/descriptor.h"
#include "core/settings.h"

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
  wire::NetworkContact contact;  ///< What to tell the peers.
};

}  // namespace xfer::impl
