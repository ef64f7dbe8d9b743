#include "net/sockets.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <sstream>
#include <thread>

#include "core/error.h"

namespace xfer::impl {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

void set_option(int socket, int level, int name, int value) {
  ::setsockopt(socket, level, name, &value, sizeof value);
}

/// Formats an address as /proc/net/tcp does.
std::string in_socket_table(const Address& address) {
  std::string text;
  for (size_t at = 0; at < address.ip().size(); at += sizeof(uint32_t)) {
    uint32_t word = 0;
    std::memcpy(&word, address.ip().data() + at, sizeof word);
    text += fmt::format("{:08X}", word);
  }
  return fmt::format("{}:{:04X}", text, address.port());
}

/// TCP carries no credentials, but on loopback the peer's socket is in this host's socket table.
std::optional<uid_t> owner_of_other_end(const FileDescriptor& socket) {
  const Address near = Address::of_socket(socket.get());
  const std::string established = fmt::format(
      "{} {} 01 ", in_socket_table(Address::of_peer(socket.get())), in_socket_table(near));
  std::ifstream table(near.family() == AF_INET ? "/proc/thread-self/net/tcp"
                                               : "/proc/thread-self/net/tcp6");
  if (!table && errno == EMFILE) fail_errno("looking up a connection's user");
  for (std::string line; std::getline(table, line);) {
    if (line.find(established) == std::string::npos) continue;
    std::istringstream fields(line);
    std::string skipped;
    for (int column = 0; column < 7; ++column) fields >> skipped;
    if (uid_t owner = 0; fields >> owner) return owner;
  }
  return std::nullopt;
}

/// Returns false, with errno set, if the port is taken.
///
/// SO_REUSEADDR allows binding despite an earlier job's connections in TIME_WAIT. But two sockets
/// that have it can bind the same port, which then belongs to the first that listens.
bool try_bind(const FileDescriptor& socket, const Address& local, Listen when, bool reuse) {
  if (reuse && !local.is_local()) set_option(socket.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  if (local.family() == AF_INET6) set_option(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
  return ::bind(socket.get(), local.get(), local.size()) == 0 &&
         (when == Listen::kLater || ::listen(socket.get(), SOMAXCONN) == 0);
}

}  // namespace

FileDescriptor open_socket(const Address& address) {
  const int fd = ::socket(address.family(), SOCK_STREAM | kSocketFlags, 0);
  if (fd < 0 && errno == EAFNOSUPPORT) return {};
  return {fd, "socket"};
}

FileDescriptor bind_socket(const Address& address, PortRange ports, Listen when) {
  if (address.is_local() || address.port() != 0) ports = {};
  // More than one pass, since two ranks that listen at the same instant can both be refused.
  for (int pass = 0; pass < 3; ++pass) {
    for (uint32_t port = ports.first; port <= ports.last; ++port) {
      FileDescriptor socket = open_socket(address);
      if (!socket) fail(XFER_SYSTEM_ERROR, "this host cannot listen at {}", address.text());
      const Address local = port == 0 ? address : address.with_port(static_cast<uint16_t>(port));
      if (try_bind(socket, local, when, when == Listen::kNow || pass > 0)) return socket;
      if (errno != EADDRINUSE || port == 0) fail_errno("listening at " + local.text());
    }
    std::this_thread::sleep_for(std::chrono::microseconds(::gettid() % 64 * 50));
  }
  fail(XFER_SYSTEM_ERROR, "XFER_PORT_RANGE: ports {} to {} of {} are all in use", ports.first,
       ports.last, address.host());
}

std::vector<FileDescriptor> bind_sockets(const std::vector<NetworkInterface>& interfaces,
                                         PortRange ports, Listen when) {
  std::vector<FileDescriptor> sockets;
  for (const NetworkInterface& interface : interfaces) {
    try {
      sockets.push_back(bind_socket(interface.address, ports, when));
    } catch (const Error& error) {
      // Such as an IPv6 address that is still being checked for duplicates.
      if (sockets.empty() && &interface == &interfaces.back()) throw;
      log(LogLevel::kInfo, "not using {}: {}", interface.name, error.what());
    }
  }
  return sockets;
}

void start_listening(const FileDescriptor& socket) {
  if (::listen(socket.get(), SOMAXCONN) != 0) {
    fail_errno("listening at " + Address::of_socket(socket.get()).text());
  }
  // Accepted connections inherit the option, so they do not block the port for the next job.
  set_option(socket.get(), SOL_SOCKET, SO_REUSEADDR, 1);
}

FileDescriptor accept_socket(const FileDescriptor& listener) {
  const int fd = ::accept4(listener.get(), nullptr, nullptr, kSocketFlags);
  if (fd < 0 && (errno == EAGAIN || errno == EINTR || errno == ECONNABORTED)) return {};
  return {fd, "accepting a connection"};
}

bool would_block() {
  return errno == EAGAIN || errno == EINTR || errno == ENOBUFS || errno == ENOMEM;
}

void set_no_delay(const FileDescriptor& socket) {
  set_option(socket.get(), IPPROTO_TCP, TCP_NODELAY, 1);
}

void enable_keepalive(int socket, Duration limit) {
  const int seconds = static_cast<int>(std::clamp(to_seconds(limit), 2.0, 30000.0));
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, seconds / 2);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, std::max(seconds / 8, 1));
  set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, 1000 * seconds);
}

size_t unacknowledged_bytes(const FileDescriptor& socket) {
  int bytes = 0;
  return ::ioctl(socket.get(), SIOCOUTQ, &bytes) == 0 ? bytes : 0;
}

size_t unsent_bytes(const FileDescriptor& socket) {
  int bytes = 0;
  return ::ioctl(socket.get(), SIOCOUTQNSD, &bytes) == 0 ? bytes : 0;
}

bool has_icmp_error(const FileDescriptor& socket) {
  msghdr message{};
  return ::recvmsg(socket.get(), &message, MSG_ERRQUEUE) >= 0;
}

std::optional<bool> is_same_user(const FileDescriptor& socket) {
  if (Address::of_socket(socket.get()).is_local()) {
    ucred peer{};
    socklen_t length = sizeof peer;
    return ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
           peer.uid == ::geteuid();
  }
  // A read of the table may skip lines while other sockets are opened and closed.
  for (int readings = 0; readings < 4; ++readings) {
    if (const auto owner = owner_of_other_end(socket)) return *owner == ::geteuid();
  }
  return std::nullopt;
}

}  // namespace xfer::impl
