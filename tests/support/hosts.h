#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <set>
#include <string>
#include <vector>

#include "support/ranks.h"

namespace xfer::test {

/// run_ranks() with rank r in the network namespace of host `hosts[r]`, whose address is
/// 10.79.0.(host + 1). An isolated bridge connects the hosts. Skips the test without root.
void run_on_hosts(const std::vector<int>& hosts, const std::function<void(Rank&)>& body,
                  const std::set<int>& killed = {});

/// Adds an nftables rule for packets that arrive at this process's host.
void filter_input(const std::string& rule);
void drop_all_input_for(std::chrono::milliseconds time);
void clear_filters();

/// A TCP connection of this process.
struct Flow {
  auto operator<=>(const Flow&) const = default;

  /// An nftables expression that matches its packets in either direction.
  std::string match() const;

  uint16_t own_port;
  uint16_t peer_port;
};

/// This process's connections to `host`, except those in `known`.
std::set<Flow> flows_to(int host, const std::set<Flow>& known = {});

}  // namespace xfer::test
