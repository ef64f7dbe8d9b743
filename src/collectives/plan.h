#pragma once

#include <cstdint>

#include "collectives/budget.h"
#include "collectives/call.h"
#include "collectives/schedule.h"
#include "collectives/topology.h"

namespace xfer::impl {

/// The cheaper way to run an all-reduce, plain or quantized. It depends on nothing that differs
/// between ranks or runs.
Algorithm cheapest_all_reduce(const Shape& shape, int ranks);

/// How one rank runs calls of one shape.
struct Plan {
  /// Keeps the schedule's storage, so that a new shape allocates nothing once warm.
  void make(const Call& call, const Topology& ranks, const Budget& budget, Algorithm forced);

  Schedule schedule;
  uint64_t chunk = 0;  ///< In elements: whole groups, and the same on all ranks.
  uint64_t ticks = 0;
  /// The rank before this one has no data for it in the first round, and sends its signature alone.
  bool expects_announcement = false;
  size_t window = 0;  ///< How much of the staging ring to cycle through.
  /// Steps that lag no more than this make output that is sent on, and should stay in the cache.
  uint32_t forwarded_lag = 0;
};

}  // namespace xfer::impl
