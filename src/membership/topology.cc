#include "membership/topology.h"

#include <algorithm>

namespace xfer::impl {

Topology::Topology(int rank, std::span<const int> first_ranks)
    : rank_(rank),
      size_(static_cast<int>(first_ranks.size())),
      are_hosts_in_rank_order_(std::ranges::is_sorted(first_ranks)) {
  for (int i = 0; i < 2 * size_; ++i) twice_.push_back(i % size_);
  for (const int each : everyone()) {
    const int host = first_ranks[each] == each ? hosts() : host_of(first_ranks[each]);
    if (host == hosts()) hosts_.emplace_back();
    locations_.push_back({host, static_cast<int>(hosts_[host].size())});
    hosts_[host].push_back(each);
  }
  const auto [smallest, largest] = std::ranges::minmax(hosts_, {}, &std::vector<int>::size);
  smallest_host_ = static_cast<int>(smallest.size());
  largest_host_ = static_cast<int>(largest.size());
}

}  // namespace xfer::impl
