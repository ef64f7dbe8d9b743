#pragma once

#include <algorithm>
#include <span>

#include "collectives/algorithms/schedule.h"
#include "collectives/call.h"
#include "membership/topology.h"

namespace xfer::impl {

inline Slice in(Extent extent) { return {Area::kInput, extent.first, extent.count}; }
inline Slice out(Extent extent) { return {Area::kOutput, extent.first, extent.count}; }

/// The ranks among which an algorithm runs: all, those of a host, or one from each host.
class Team {
 public:
  /// `members` must contain `rank`, and live as long as the schedule.
  Team(std::span<const int> members, int rank)
      : members_(members),
        index_(static_cast<int>(std::ranges::find(members, rank) - members.begin())) {}

  static Team of_all(const Topology& ranks) { return {ranks.everyone(), ranks.rank()}; }
  static Team of_host(const Topology& ranks) { return {ranks.own_host(), ranks.rank()}; }

  /// The rail peers of `rank`, in host order: on each host, the rank with the same local rank,
  /// modulo that host's size.
  static std::span<const int> rail_peers_of(Schedule& schedule, const Topology& ranks, int rank) {
    std::vector<int>& rail_peers = schedule.new_list();
    for (int host = 0; host < ranks.hosts(); ++host)
      rail_peers.push_back(ranks.rail_peer_of(rank, host));
    return rail_peers;
  }

  int size() const { return static_cast<int>(members_.size()); }
  int index() const { return index_; }
  std::span<const int> members() const { return members_; }

  /// Indices wrap around.
  std::span<const int> at(int index) const { return members_.subspan(wrap(index), 1); }
  int wrap(int index) const { return ((index % size()) + size()) % size(); }

  /// The other members, starting after this rank so that not all address the same peer first.
  std::span<const int> others(Schedule& schedule) const {
    std::vector<int>& list = schedule.new_list();
    for (int i = 1; i < size(); ++i) list.push_back(at(index_ + i)[0]);
    return list;
  }

  /// This member and the one at `other`, in an order that both agree on.
  std::span<const int> pair_with(Schedule& schedule, int other) const {
    other = wrap(other);
    return schedule.new_list() = {members_[std::min(index_, other)],
                                  members_[std::max(index_, other)]};
  }

 private:
  std::span<const int> members_;
  int index_;
};

}  // namespace xfer::impl
