#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <future>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/text.h"

namespace xfer::impl {

/// A socket address: IPv4, IPv6, or an abstract Unix socket name ("local"). An abstract name is
/// visible in one network namespace of one machine and leaves no file behind.
class Address {
 public:
  Address() = default;
  /// An IPv4-mapped IPv6 address is converted to plain IPv4.
  Address(const sockaddr* address, size_t bytes);

  static Address local(std::string_view name);
  /// Returns nullopt unless the host is a numeric IP address.
  static std::optional<Address> numeric(const HostPort& host_port);
  static Address of_socket(int socket);
  static Address of_peer(int socket);

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  socklen_t size() const { return size_; }
  int family() const { return storage_.ss_family; }

  bool is_local() const { return family() == AF_UNIX; }
  bool is_loopback() const;
  bool is_ipv6_link_local() const;
  bool is_wildcard() const {
    return !ip().empty() && ip().find_first_not_of('\0') == std::string_view::npos;
  }

  /// The 4 or 16 bytes of an IP address.
  std::string_view ip() const;
  uint16_t port() const;
  Address with_port(uint16_t port) const;

  std::string host() const;
  /// "10.0.0.1:4000", "[fd00::1]:4000" or "@name".
  std::string text() const;

  bool operator==(const Address& other) const { return text() == other.text(); }

 private:
  sockaddr_storage storage_{};
  socklen_t size_ = 0;
};

/// Queries the system's resolver, which may block for long. Throws if the name has no address.
std::vector<Address> resolve(const HostPort& host_port);
/// The same without blocking. A name, unlike a numeric address, takes a thread while it lasts.
std::future<std::vector<Address>> resolve_in_background(const HostPort& host_port);

}  // namespace xfer::impl
