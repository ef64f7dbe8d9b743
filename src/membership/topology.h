#pragma once

#include <span>
#include <vector>

namespace xfer::impl {

/// The layout of a communicator's ranks on hosts, as seen from one rank. A host is a shared-memory
/// domain: a set of ranks that map each other's memory. Hosts are numbered by their lowest ranks.
class Topology {
 public:
  /// `first_ranks` has, for each rank, the lowest rank of its host.
  Topology(int rank, std::span<const int> first_ranks);

  int rank() const { return rank_; }
  int size() const { return size_; }

  /// The rank `steps` positions after this one, around the ring. `steps` may be negative.
  int after(int steps) const { return (((rank_ + steps) % size_) + size_) % size_; }

  // These lists live as long as the topology.
  std::span<const int> everyone() const { return std::span(twice_).first(size_); }
  /// Starts after this rank, so that the ranks do not all contact the same peer first.
  std::span<const int> others() const { return std::span(twice_).subspan(rank_ + 1, size_ - 1); }
  std::span<const int> only(int peer) const { return std::span(twice_).subspan(peer, 1); }

  int hosts() const { return static_cast<int>(hosts_.size()); }
  int host_of(int rank) const { return locations_[rank].host; }
  /// The index of `rank` among the ranks of its host.
  int local_rank_of(int rank) const { return locations_[rank].local_rank; }
  std::span<const int> ranks_on(int host) const { return hosts_[host]; }
  std::span<const int> own_host() const { return ranks_on(host_of(rank_)); }
  int smallest_host() const { return smallest_host_; }
  int largest_host() const { return largest_host_; }
  /// Whether ranks communicate both within hosts and between hosts.
  bool is_hierarchical() const { return hosts() > 1 && largest_host_ > 1; }
  /// Whether each host's ranks are consecutive, so that host order is rank order.
  bool are_hosts_in_rank_order() const { return are_hosts_in_rank_order_; }

  /// The first rank of the next host, around the ring. Every rank stays connected to its neighbour.
  int ring_neighbour() const { return ranks_on((host_of(rank_) + 1) % hosts()).front(); }

  /// The rank on `host` with the same local rank as `rank`, modulo the host's size.
  int rail_peer_of(int rank, int host) const {
    return hosts_[host][local_rank_of(rank) % hosts_[host].size()];
  }
  int local_rail_peer_of(int rank) const { return rail_peer_of(rank, host_of(rank_)); }

 private:
  struct RankLocation {
    int host;
    int local_rank;
  };

  int rank_;
  int size_;
  /// All ranks, listed twice, so that others() is contiguous.
  std::vector<int> twice_;
  std::vector<RankLocation> locations_;
  std::vector<std::vector<int>> hosts_;
  int smallest_host_ = 0;
  int largest_host_ = 0;
  bool are_hosts_in_rank_order_;
};

}  // namespace xfer::impl
