#pragma once

#include <span>
#include <vector>

#include "collectives/algorithms/schedule.h"
#include "membership/topology.h"
#include "transport/channel/control_block.h"

namespace xfer::impl {

/// Groups the other hosts into windows, for algorithms in which a rail peer relays a message for
/// each other host. Two pipeline steps of relayed messages must fit in a channel, so a host handles
/// one window at a time. The first window holds the host itself and the nearest around the ring.
class RelayHostGroups {
 public:
  /// Leaves room in a channel for a few other messages.
  static constexpr int kMaxRelayed = (SendQueue::kCells / 2) - 8;

  explicit RelayHostGroups(const Topology& ranks)
      : ranks_(ranks),
        per_host_(static_cast<int>(divide_up(ranks.largest_host(), ranks.smallest_host()))),
        width_(std::min(kMaxRelayed / per_host_, ranks.hosts() - 1)) {}

  /// The number of windows. 0 if hosts are so uneven that one host is too much for a rail peer.
  int count() const { return width_ == 0 ? 0 : of_distance(ranks_.hosts() - 1) + 1; }
  /// Per window: the most ranks that one rank relays for, and the most ranks in all.
  int max_relayed() const { return (width_ + 1) * per_host_; }
  int max_ranks() const { return std::min(ranks_.size(), (width_ + 1) * ranks_.largest_host()); }

  /// The windows in which this rank's host sends to `host`, and receives from it.
  int to(int host) const { return of_distance(host - ranks_.host_of(ranks_.rank())); }
  int from(int host) const { return of_distance(ranks_.host_of(ranks_.rank()) - host); }

  std::span<const int> ranks_ahead(Schedule& schedule, int window) const {
    return ranks_where(schedule, [&](int host) { return to(host) == window; });
  }
  std::span<const int> ranks_behind(Schedule& schedule, int window) const {
    return ranks_where(schedule, [&](int host) { return from(host) == window; });
  }

 private:
  int of_distance(int hosts) const {
    return hosts == 0 ? 0 : (((hosts + ranks_.hosts()) % ranks_.hosts()) - 1) / width_;
  }

  template <class Test>
  std::span<const int> ranks_where(Schedule& schedule, Test test) const {
    std::vector<int>& list = schedule.new_list();
    for (int host = 0; host < ranks_.hosts(); ++host) {
      if (test(host)) std::ranges::copy(ranks_.ranks_on(host), std::back_inserter(list));
    }
    return list;
  }

  const Topology& ranks_;
  int per_host_;
  int width_;
};

}  // namespace xfer::impl
