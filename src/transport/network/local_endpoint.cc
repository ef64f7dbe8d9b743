#include "transport/network/local_endpoint.h"

#include "net/sockets.h"
#include "transport/fabric/providers.h"

namespace xfer::impl {

LocalEndpoint::LocalEndpoint(const Settings& settings, const Placement& placement) {
  const std::vector<NetworkInterface> interfaces =
      choose_interfaces(settings.interface, placement.loopback_suffices, placement.reached_from);
  listeners = bind_sockets(interfaces, settings.port_range);
  for (const FileDescriptor& socket : listeners) {
    contact.add_addresses(Address::of_socket(socket.get()).text());
  }
  if (!may_share_memory(settings)) {
    *contact.mutable_liveness_page() = liveness_page.emplace().contact(settings.host_id);
  }
  fabric =
      FabricAccess::open(*worker, {settings, interfaces, placement.device, placement.local_rank});
}

}  // namespace xfer::impl
