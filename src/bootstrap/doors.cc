#include "bootstrap/doors.h"

#include <algorithm>

#include "bootstrap/interfaces.h"
#include "bootstrap/secrets.h"
#include "bootstrap/sockets.h"

namespace xfer::impl {
namespace {

bool has_outside_interface() {
  return std::ranges::any_of(list_interfaces(),
                             [](const Interface& each) { return !each.address.is_loopback(); });
}

}  // namespace

MeetingPoint::Doors bind_doors(const Settings& settings, Spread spread, wire::RootInfo& info) {
  info.set_version(kProtocolVersion);
  info.set_local_name("xfer-root-" + random_name());
  info.set_network_stack(network_stack_id());

  MeetingPoint::Doors doors;
  doors.now.push_back(bind_socket(Address::local(info.local_name())));
  if (spread == Spread::kThisHost || settings.transport == TransportKind::kShm ||
      (settings.interface.empty() && !has_outside_interface())) {
    return doors;
  }
  const bool is_needed = spread == Spread::kOtherHosts;
  for (Descriptor& door :
       bind_sockets(choose_interfaces(settings.interface, false, std::nullopt), settings.port_range,
                    is_needed ? Opening::kNow : Opening::kLater)) {
    info.add_addresses(Address::of_socket(door.get()).text());
    (is_needed ? doors.now : doors.late).push_back(std::move(door));
  }
  return doors;
}

std::vector<Address> find_doors(const wire::RootInfo& info) {
  if (info.network_stack() == network_stack_id()) return {Address::local(info.local_name())};
  std::vector<Address> addresses =
      order_for_dialing(addresses_from_wire(info.addresses()), list_interfaces());
  if (addresses.empty()) {
    fail(XFER_INVALID_ARGUMENT,
         "the root info was made on another host, and has no address that this one can reach; "
         "check XFER_INTERFACE and XFER_TRANSPORT there");
  }
  return addresses;
}

}  // namespace xfer::impl
