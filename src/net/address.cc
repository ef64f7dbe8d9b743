#include "net/address.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>

#include "core/error.h"
#include "core/os/thread.h"

namespace xfer::impl {
namespace {

constexpr size_t kNameOffset = offsetof(sockaddr_un, sun_path) + 1;
constexpr size_t kPortOffset = offsetof(sockaddr_in, sin_port);
static_assert(kPortOffset == offsetof(sockaddr_in6, sin6_port));

/// Returns getaddrinfo's status.
int look_up(const HostPort& host_port, int flags, std::vector<Address>& found) {
  const addrinfo hints{.ai_flags = flags, .ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  const int status = ::getaddrinfo(host_port.host.c_str(), nullptr, &hints, &list);
  const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> owner(list, ::freeaddrinfo);
  for (const addrinfo* each = list; each != nullptr; each = each->ai_next) {
    found.push_back(Address(each->ai_addr, each->ai_addrlen).with_port(host_port.port));
  }
  return status;
}

template <class Call>
Address query_socket(Call call, int socket) {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  auto* const address = reinterpret_cast<sockaddr*>(&storage);
  return call(socket, address, &size) == 0 ? Address(address, size) : Address();
}

}  // namespace

Address::Address(const sockaddr* address, size_t bytes)
    : size_(static_cast<socklen_t>(std::min(bytes, sizeof storage_))) {
  std::memcpy(&storage_, address, size_);
  constexpr std::string_view kMapped("\0\0\0\0\0\0\0\0\0\0\xff\xff", 12);
  if (ip().starts_with(kMapped)) {
    sockaddr_in plain{.sin_family = AF_INET, .sin_port = htons(port())};
    std::memcpy(&plain.sin_addr, ip().data() + kMapped.size(), sizeof plain.sin_addr);
    std::memcpy(&storage_, &plain, sizeof plain);
    size_ = sizeof plain;
  }
}

Address Address::local(std::string_view name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t length = name.copy(&address.sun_path[1], sizeof address.sun_path - 1);
  return {reinterpret_cast<const sockaddr*>(&address), kNameOffset + length};
}

std::optional<Address> Address::numeric(const HostPort& host_port) {
  std::vector<Address> found;
  look_up(host_port, AI_NUMERICHOST, found);
  return found.empty() ? std::nullopt : std::optional(found.front());
}

Address Address::of_socket(int socket) { return query_socket(::getsockname, socket); }
Address Address::of_peer(int socket) { return query_socket(::getpeername, socket); }

bool Address::is_loopback() const {
  constexpr std::string_view kIpv6("\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\1", 16);
  return family() == AF_INET ? ip()[0] == 127 : ip() == kIpv6;
}

bool Address::is_ipv6_link_local() const {
  return family() == AF_INET6 &&
         IN6_IS_ADDR_LINKLOCAL(&reinterpret_cast<const sockaddr_in6&>(storage_).sin6_addr);
}

std::string_view Address::ip() const {
  const auto* const bytes = reinterpret_cast<const char*>(&storage_);
  if (family() == AF_INET) return {bytes + offsetof(sockaddr_in, sin_addr), sizeof(in_addr)};
  if (family() == AF_INET6) return {bytes + offsetof(sockaddr_in6, sin6_addr), sizeof(in6_addr)};
  return {};
}

uint16_t Address::port() const {
  uint16_t port = 0;
  std::memcpy(&port, reinterpret_cast<const char*>(&storage_) + kPortOffset, sizeof port);
  return ntohs(port);
}

Address Address::with_port(uint16_t port) const {
  Address changed = *this;
  port = htons(port);
  std::memcpy(reinterpret_cast<char*>(&changed.storage_) + kPortOffset, &port, sizeof port);
  return changed;
}

std::string Address::host() const {
  std::array<char, NI_MAXHOST> text{};
  ::getnameinfo(get(), size_, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

std::string Address::text() const {
  if (!ip().empty()) return HostPort{host(), port()}.text();
  if (size_ <= kNameOffset) return "this host";
  return '@' +
         std::string(reinterpret_cast<const char*>(&storage_) + kNameOffset, size_ - kNameOffset);
}

std::vector<Address> resolve(const HostPort& host_port) {
  std::vector<Address> found;
  if (const int status = look_up(host_port, 0, found); status != 0) {
    fail(XFER_SYSTEM_ERROR, "the name '{}' has no address: {}", host_port.host,
         ::gai_strerror(status));
  }
  return found;
}

std::future<std::vector<Address>> resolve_in_background(const HostPort& host_port) {
  const auto lookup = std::make_shared<std::packaged_task<std::vector<Address>()>>(
      [host_port] { return resolve(host_port); });
  std::future<std::vector<Address>> result = lookup->get_future();
  if (Address::numeric(host_port)) {
    (*lookup)();
  } else {
    start_thread("xfer-resolve", [lookup] { (*lookup)(); }).detach();
  }
  return result;
}

}  // namespace xfer::impl
