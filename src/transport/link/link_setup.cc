#include "transport/link/link_setup.h"

#include <algorithm>
#include <atomic>

#include "core/log.h"
#include "net/wire.h"
#include "transport/fabric/providers.h"

namespace xfer::impl {

FabricAccess FabricAccess::open(Worker& worker, const FabricRequest& request) {
  const bool is_required = request.settings.transport == TransportKind::kFabric;
  if (std::string why = why_not_try_fabric(request.settings); !why.empty()) {
    if (is_required) fail(XFER_INVALID_ARGUMENT, "XFER_TRANSPORT is fabric, but {}", why);
    return {nullptr, std::move(why)};
  }
  try {
    return {worker.fabric_endpoint(request), ""};
  } catch (const Error& error) {
    if (is_required) throw;
    static std::atomic<bool> has_warned{false};
    log(has_warned.exchange(true) ? LogLevel::kInfo : LogLevel::kWarn,
        "using TCP, since RDMA cannot be used: {}", error.what());
    return {nullptr, std::string(error.what()).substr(0, 400)};
  }
}

Error LinkSetup::error_blaming(const End& end, xfer_status status, const std::string& text) const {
  return {status, text, ranks > 0 ? std::vector{static_cast<int>(end.id)} : std::vector<int>()};
}

Error LinkSetup::peer_error(std::string_view what) const {
  return error_blaming(peer, XFER_PEER_FAILED, fmt::format("{} {}", peer.name, what));
}

std::optional<Error> LinkSetup::lack_of_socket(const Dialer::Round& round) const {
  const auto found = std::ranges::find(round.failures, CloseReason::kNoSocket, &CloseReason::kind);
  if (found == round.failures.end()) return std::nullopt;
  return error_blaming(
      own, XFER_SYSTEM_ERROR,
      fmt::format("{} cannot connect to {}: {}", own.name, peer.name, found->text));
}

wire::Hello LinkSetup::hello() const {
  wire::Hello message;
  message.set_from(own.id);
  message.set_to(peer.id);
  return message;
}

std::string hello_reply(bool accepted, uint32_t incarnation) {
  wire::HelloReply reply;
  reply.set_accepted(accepted);
  reply.set_incarnation(incarnation);
  return reply.SerializeAsString();
}

std::string hello_reply(const Error& reason) {
  wire::HelloReply reply;
  *reply.mutable_failure() = to_wire(reason);
  return reply.SerializeAsString();
}

wire::HelloReply read_hello_reply(const std::string& bytes) {
  wire::HelloReply reply;
  return reply.ParseFromString(bytes) ? reply : wire::HelloReply();
}

}  // namespace xfer::impl
