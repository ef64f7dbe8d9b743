#pragma once

// The schedules of a mixture of experts. experts/route_list.h explains pairs, streams and windows.
//
// What a rank receives depends on its peers' routes. Until those have arrived, a schedule has the
// same steps, with too few chunks.

#include "collectives/algorithms/schedule.h"
#include "collectives/experts/row_layout.h"

namespace xfer::impl {

/// Each rank sends each other rank its list, in one round.
void exchange_routes(Schedule& schedule, const Topology& ranks, const Routing& routing,
                     const RowLayout& layout);

/// Each rank sends a stream to the other ranks of its host, and one to its rail peer on each other
/// host, which relays it. With `exchanges`, the lists go out just ahead of the first tokens, and no
/// rank waits for a peer before it sends.
void dispatch(Schedule& schedule, const Topology& ranks, const Routing& routing,
              const RowLayout& layout, bool exchanges);

/// Each row goes straight to its token's rank. Partial sums on the way would make the bits depend
/// on the placement.
void combine(Schedule& schedule, const Topology& ranks, const Routing& routing,
             const RowLayout& layout);

}  // namespace xfer::impl
