#pragma once

#include <cstdint>
#include <vector>

#include "collectives/method.h"
#include "collectives/schedule.h"

namespace xfer::impl {

/// How the elements of an area are held.
Encoding encoding_of(Area area, const Shape& shape);

/// How one rank runs calls of one shape.
struct Plan {
  /// Keeps the schedule's storage, so that a new shape allocates nothing once warm.
  void make(const Call& call, const Topology& ranks, const Budget& budget, const Method& method);

  Schedule schedule;
  std::vector<Reduction> reductions;  ///< By step, for those that reduce or decode.
  uint64_t ticks = 0;
  /// The rank before this one has no data for it in the first round, and sends its signature alone.
  bool expects_announcement = false;
  size_t window = 0;  ///< How much of the staging ring to cycle through.
  /// Steps that lag no more than this make output that is sent on, and should stay in the cache.
  uint32_t forwarded_lag = 0;
};

}  // namespace xfer::impl
