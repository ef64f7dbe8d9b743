#pragma once

// The collectives whose arrays have a part for each rank. Each algorithm writes one rank's
// schedule.

#include <functional>

#include "collectives/algorithms/team.h"

namespace xfer::impl {

// In one round, each rank reads what it needs from where that is.
void direct_reduce_scatter(Schedule& schedule, const Topology& ranks, const Partition& input);
void direct_all_gather(Schedule& schedule, const Topology& ranks, const Partition& output);
void direct_all_to_all(Schedule& schedule, const Topology& ranks, const Partition& input,
                       const Partition& output);
void direct_gather(Schedule& schedule, const Topology& ranks, const Partition& output, int root);
void direct_scatter(Schedule& schedule, const Topology& ranks, const Partition& input, int root);

/// A rank's deputies reduce its part of their hosts' inputs, and it reduces what they make.
void reduce_scatter_by_host(Schedule& schedule, const Topology& ranks, const Partition& input);

/// A rank's part crosses once to each host, to its deputy, from which the others there read.
void all_gather_by_host(Schedule& schedule, const Topology& ranks, const Partition& output);

/// The first round of reduce_scatter_by_host(). In the second it hands `contribute` this host's
/// partial result for each rank that this one stands for.
void reduce_parts_within_host(Schedule& schedule, const Topology& ranks, const Partition& input,
                              const std::function<void(int owner, Slice partial)>& contribute);

}  // namespace xfer::impl
