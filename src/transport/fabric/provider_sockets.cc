#include "transport/fabric/provider_sockets.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

namespace xfer::impl {
namespace {

/// Unlike its number, this is not given to another socket. 0 if it is none.
ino_t identity_of(int descriptor) {
  struct stat status{};
  // By its path, since the descriptor may be another thread's, which is closing it.
  const std::string path = "/proc/self/fd/" + std::to_string(descriptor);
  return ::stat(path.c_str(), &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

/// `get_name` is getsockname or getpeername. Returns no address if it fails.
Address address_of(int socket, auto get_name) {
  sockaddr_storage found{};
  socklen_t size = sizeof found;
  auto* const name = reinterpret_cast<sockaddr*>(&found);
  return get_name(socket, name, &size) == 0 ? Address(name, size) : Address();
}

bool is_same(const Address& found, const Address& wanted) {
  return found.family() == wanted.family() && found == wanted;
}

std::vector<std::pair<int, ino_t>> list_sockets() {
  std::vector<std::pair<int, ino_t>> sockets;
  std::error_code failed;
  for (std::filesystem::directory_iterator entry("/proc/self/fd", failed), end;
       !failed && entry != end; entry.increment(failed)) {
    const int descriptor = std::stoi(entry->path().filename());
    if (const ino_t identity = identity_of(descriptor)) sockets.emplace_back(descriptor, identity);
  }
  return sockets;
}

}  // namespace

OrphanedSockets::~OrphanedSockets() {
  for (const auto& [socket, identity] : sockets_) {
    if (identity_of(socket) == identity) ::close(socket);
  }
}

void OrphanedSockets::note(const Address& address) {
  for (const auto& [socket, identity] : list_sockets()) {
    if (is_same(address_of(socket, ::getsockname), address))
      sockets_.emplace_back(socket, identity);
  }
}

void end_input(const Address& own, const std::vector<Address>& peers) {
  for (const auto& [socket, identity] : list_sockets()) {
    const Address remote = address_of(socket, ::getpeername);
    if (remote.family() != own.family()) continue;
    if (is_same(address_of(socket, ::getsockname), own) || std::ranges::count(peers, remote) > 0) {
      ::shutdown(socket, SHUT_RD);
    }
  }
}

}  // namespace xfer::impl
