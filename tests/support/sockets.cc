#include "support/sockets.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <sched.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <random>

#include "support/ranks.h"

namespace xfer::test {
namespace {

template <class Call>
bool on_loopback(Call call, int socket, uint16_t port) {
  const sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
  return socket >= 0 &&
         call(socket, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
}

}  // namespace

uint16_t free_port() {
  std::random_device random;
  for (;;) {
    const auto port = static_cast<uint16_t>(10000 + (random() % 10000));
    const int probe = ::socket(AF_INET, SOCK_STREAM, 0);
    const bool is_free = on_loopback(::bind, probe, port);
    ::close(probe);
    if (is_free) return port;
  }
}

std::set<std::string> listening_addresses() {
  std::set<std::string> found;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int fd = std::stoi(entry.path().filename());
    int listens = 0;
    socklen_t length = sizeof listens;
    if (::getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &length) != 0 || listens == 0)
      continue;
    sockaddr_storage storage{};
    auto* const address = reinterpret_cast<sockaddr*>(&storage);
    length = sizeof storage;
    std::array<char, 64> host{};
    std::array<char, 8> port{};
    if (::getsockname(fd, address, &length) != 0 || storage.ss_family == AF_UNIX) continue;
    ::getnameinfo(address, length, host.data(), host.size(), port.data(), port.size(),
                  NI_NUMERICHOST | NI_NUMERICSERV);
    found.insert(std::string(host.data()) + ':' + port.data());
  }
  return found;
}

std::vector<int> connected_sockets() {
  std::vector<int> sockets;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int socket = std::stoi(entry.path().filename());
    sockaddr_storage peer{};
    socklen_t length = sizeof peer;
    if (::getpeername(socket, reinterpret_cast<sockaddr*>(&peer), &length) == 0 &&
        (peer.ss_family == AF_INET || peer.ss_family == AF_INET6)) {
      sockets.push_back(socket);
    }
  }
  return sockets;
}

void reset_connection(int socket) {
  const sockaddr nowhere{.sa_family = AF_UNSPEC};
  std::ignore = ::connect(socket, &nowhere, sizeof nowhere);
}

bool enter_own_network() {
  if (::unshare(CLONE_NEWNET) != 0) return false;
  // NOLINTNEXTLINE(bugprone-command-processor)
  return std::system("PATH=$PATH:/usr/sbin:/sbin ip link set lo up") == 0;
}

size_t count_descriptors() {
  return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/fd"));
}

Stranger::Stranger(uint16_t port, std::string_view bytes) {
  for (int tries = 0; tries < 20'000; ++tries, sleep_for_ms(1)) {
    socket_ = ::socket(AF_INET, SOCK_STREAM, 0);
    if (socket_ >= 0 && on_loopback(::connect, socket_, port)) {
      ::send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
      return;
    }
    ::close(socket_);
  }
  throw std::runtime_error("nothing listens at port " + std::to_string(port));
}

Stranger::~Stranger() { ::close(socket_); }

}  // namespace xfer::test
