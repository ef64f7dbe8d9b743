#pragma once

// Stream sockets that never block, and that neither a forked child nor an exec keeps.

#include <optional>
#include <vector>

#include "bootstrap/interfaces.h"
#include "core/descriptor.h"
#include "core/settings.h"

namespace xfer::impl {

/// Empty if the system lacks the address's family.
Descriptor open_socket(const Address& address);

/// A socket listens from the start, or only holds its port until start_listening().
enum class Opening : uint8_t { kNow, kLater };

/// Bound to the address's port, or to the first free one of `ports` if it has none. An IPv6
/// wildcard takes IPv4 too.
Descriptor bind_socket(const Address& address, PortRange ports = {},
                       Opening opening = Opening::kNow);
/// One on each of the interfaces that can be used. Throws if none can.
std::vector<Descriptor> bind_sockets(const std::vector<Interface>& interfaces, PortRange ports,
                                     Opening opening = Opening::kNow);
void start_listening(const Descriptor& socket);

/// Empty if no connection is waiting.
Descriptor accept_socket(const Descriptor& listener);

/// Sends small messages at once.
void disable_delay(const Descriptor& socket);

/// Breaks a TCP connection, even an idle one, whose other host has been silent for about `limit`.
void expect_answers(int socket, Duration limit);

/// What a TCP socket has taken, and the other host has not.
size_t unacknowledged_bytes(const Descriptor& socket);
/// The part of that which has yet to leave.
size_t unsent_bytes(const Descriptor& socket);

/// After a refused call: whether the refusal came by ICMP, and so not from the other host's TCP.
bool has_icmp_error(const Descriptor& socket);

/// For a local socket, or TCP over loopback: whether the other end is this user's. Nothing if that
/// cannot be told, as when a TCP connection has closed.
std::optional<bool> is_same_user(const Descriptor& socket);

}  // namespace xfer::impl
