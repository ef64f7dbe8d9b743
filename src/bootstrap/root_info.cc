#include "bootstrap/root_info.h"

#include <cstring>
#include <map>
#include <mutex>

#include "bootstrap/interfaces.h"
#include "bootstrap/meeting.h"
#include "bootstrap/secrets.h"
#include "bootstrap/sockets.h"
#include "bootstrap/wire.h"

namespace xfer::impl {
namespace {

/// The message follows this and its length in two bytes.
constexpr std::string_view kMagic = "xfer";

/// The meeting points that no rank of this process has taken over, by name.
class OpenPoints {
 public:
  static OpenPoints& get() {
    static auto* const instance = new OpenPoints;
    return *instance;
  }

  void add(const std::string& name, std::unique_ptr<MeetingPoint> point) {
    std::vector<std::unique_ptr<MeetingPoint>> over;  // Destroyed once the lock is free.
    const std::scoped_lock lock(mutex_);
    for (auto& [other, each] : points_) {
      if (!each->inherited() && each->is_over()) over.push_back(std::move(each));
    }
    std::erase_if(points_, [](const auto& entry) { return !entry.second; });
    points_[name] = std::move(point);
  }

  std::unique_ptr<MeetingPoint> take(const std::string& name) {
    const std::scoped_lock lock(mutex_);
    const auto found = points_.find(name);
    if (found == points_.end() || found->second->inherited()) return nullptr;
    return std::move(points_.extract(found).mapped());
  }

 private:
  std::mutex& mutex_ = make_fork_safe_mutex();
  std::map<std::string, std::unique_ptr<MeetingPoint>> points_;
};

wire::RootInfo decode(const xfer_root_info& info) {
  const std::string_view bytes(info.bytes, sizeof info.bytes);
  wire::RootInfo message;
  if (!bytes.starts_with(kMagic) ||
      !message.ParseFromString(std::string(without_length(bytes.substr(kMagic.size()))))) {
    fail(XFER_INVALID_ARGUMENT,
         "this is no root info; pass all {} bytes that xfer_root_info_create made", bytes.size());
  }
  if (message.version() != kProtocolVersion) {
    fail(XFER_MISMATCH, "the root info is of protocol version {}, and this rank speaks version {}",
         message.version(), kProtocolVersion);
  }
  return message;
}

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

xfer_root_info make_root_info(const Settings& settings) {
  wire::RootInfo message;
  message.set_secret(random_bytes(kSecretBytes));
  MeetingPoint::Doors doors = bind_doors(settings, Spread::kUnknown, message);
  OpenPoints::get().add(message.local_name(),
                        std::make_unique<MeetingPoint>(
                            std::move(doors), Credentials{message.secret()}, settings.timeout));

  const std::string bytes = std::string(kMagic) + with_length(message.SerializeAsString());
  xfer_root_info info{};
  bytes.copy(info.bytes, sizeof info.bytes);
  return info;
}

Rendezvous meet_by_root_info(int rank, int size, const xfer_root_info& info) {
  require_membership(rank, size);
  const wire::RootInfo message = decode(info);
  Meeting::Venue venue{find_doors(message),
                       {message.secret()},
                       std::nullopt,
                       OpenPoints::get().take(message.local_name())};
  return {rank, size, std::make_unique<Meeting>(rank, size, std::move(venue)), message.secret()};
}

}  // namespace xfer::impl
