#include "support/hosts.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "support/sockets.h"

namespace xfer::test {
namespace {

constexpr uint32_t kFirstAddress = (10U << 24) + (79U << 16) + 1;

bool succeeds(const std::string& script) {
  // NOLINTNEXTLINE(bugprone-command-processor)
  return std::system(("set -e; PATH=$PATH:/usr/sbin:/sbin; " + script).c_str()) == 0;
}

void administer(const std::string& script) {
  if (!succeeds(script)) throw std::runtime_error("this has failed: " + script);
}

int enter_new_network() {
  if (!enter_own_network()) throw std::runtime_error("no network namespace could be made");
  return ::open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC);
}

void enter(int network) {
  if (::setns(network, CLONE_NEWNET) != 0) throw std::runtime_error("setns has failed");
}

}  // namespace

void run_on_hosts(const std::vector<int>& hosts, const std::function<void(Rank&)>& body,
                  const std::set<int>& killed) {
  if (!succeeds("unshare --net true 2>/dev/null")) GTEST_SKIP() << "it needs network namespaces";
  run_ranks(1, [&](Rank&) {
    const int hub = enter_new_network();
    administer("ip link add hub up type bridge");
    std::vector<int> networks;
    for (int host = 0; host <= std::ranges::max(hosts); ++host) {
      networks.push_back(enter_new_network());
      administer(
          fmt::format("ip link add eth0 up type veth peer name port{} netns /proc/{}/fd/{}; "
                      "ip address add 10.79.0.{}/24 dev eth0",
                      host, ::getpid(), hub, host + 1));
      enter(hub);
      administer(fmt::format("ip link set port{} master hub up", host));
    }
    run_ranks(
        static_cast<int>(hosts.size()),
        [&](Rank& rank) {
          enter(networks[hosts[rank.rank()]]);
          ::setenv("XFER_INTERFACE", fmt::format("10.79.0.{}", hosts[rank.rank()] + 1).c_str(), 1);
          body(rank);
        },
        killed);
  });
}

void filter_input(const std::string& rule) {
  administer(fmt::format(
      "nft 'add table inet cut; add chain inet cut in {{ type filter hook input priority 0; }}; "
      "add rule inet cut in iif eth0 {}'",
      rule));
}

void drop_all_input_for(std::chrono::milliseconds time) {
  filter_input("counter");
  administer(
      fmt::format("nft 'add set inet cut away {{ type inet_proto; flags timeout; }}; "
                  "add rule inet cut in iif eth0 meta l4proto @away drop; "
                  "add element inet cut away {{ tcp timeout {}s{}ms }}'",
                  time.count() / 1000, time.count() % 1000));
}

void clear_filters() { administer("nft flush ruleset"); }

std::string Flow::match() const {
  return fmt::format("tcp sport . tcp dport {{ {0} . {1}, {1} . {0} }}", own_port, peer_port);
}

std::set<Flow> flows_to(int host, const std::set<Flow>& known) {
  std::set<Flow> found;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int fd = std::stoi(entry.path().filename());
    const auto address_by = [fd](auto get) {
      sockaddr_in address{};
      socklen_t length = sizeof address;
      get(fd, reinterpret_cast<sockaddr*>(&address), &length);
      return address;
    };
    const sockaddr_in peer = address_by(::getpeername);
    const Flow flow{ntohs(address_by(::getsockname).sin_port), ntohs(peer.sin_port)};
    if (peer.sin_family == AF_INET && ntohl(peer.sin_addr.s_addr) == kFirstAddress + host &&
        !known.contains(flow)) {
      found.insert(flow);
    }
  }
  return found;
}

}  // namespace xfer::test
