#pragma once

// Non-blocking stream sockets that are closed on fork and on exec.

#include <optional>
#include <vector>

#include "core/os/file_descriptor.h"
#include "core/settings.h"
#include "net/interfaces.h"

namespace xfer::impl {

/// Returns an empty descriptor if the system lacks the address's family.
FileDescriptor open_socket(const Address& address);

/// Whether a socket listens at once, or only holds its port until start_listening().
enum class Listen : uint8_t { kNow, kLater };

/// Binds to the address's port or, if that is 0, to the first free port in `ports`. An IPv6
/// wildcard accepts IPv4 too.
FileDescriptor bind_socket(const Address& address, PortRange ports = {},
                           Listen when = Listen::kNow);
/// Binds a socket on each usable interface. Throws if none is usable.
std::vector<FileDescriptor> bind_sockets(const std::vector<NetworkInterface>& interfaces,
                                         PortRange ports, Listen when = Listen::kNow);
void start_listening(const FileDescriptor& socket);

/// Returns an empty descriptor if no connection is waiting.
FileDescriptor accept_socket(const FileDescriptor& listener);

/// After a read or a write has failed: whether errno only says to try again later.
bool would_block();

/// Sets TCP_NODELAY.
void set_no_delay(const FileDescriptor& socket);

/// Makes a TCP connection fail, even when idle, once the peer's host is silent for about `limit`.
void enable_keepalive(int socket, Duration limit);

/// The bytes written to a TCP socket that the peer's host has not acknowledged.
size_t unacknowledged_bytes(const FileDescriptor& socket);
/// The part of the unacknowledged bytes that has not been sent yet.
size_t unsent_bytes(const FileDescriptor& socket);

/// After a refused connect: whether the refusal came by ICMP rather than from the peer's TCP.
bool has_icmp_error(const FileDescriptor& socket);

/// Whether the peer runs as the same user, for a local socket or TCP over loopback. Returns nullopt
/// if that cannot be determined, as when a TCP connection has closed.
std::optional<bool> is_same_user(const FileDescriptor& socket);

}  // namespace xfer::impl
