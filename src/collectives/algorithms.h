#pragma once

// Each algorithm writes one rank's schedule. Those that reduce exchange operands directly, so every
// element is reduced once, in rank order, and the result does not depend on which one ran.

#include <cstdint>

#include "collectives/call.h"
#include "collectives/schedule.h"
#include "collectives/topology.h"

namespace xfer::impl {

/// Every rank reads all inputs whole. One round.
void one_shot_all_reduce(Schedule& schedule, const Topology& ranks, uint64_t count);

/// Each rank reduces a part, then collects the others' parts. Two rounds, and less to read.
void two_shot_all_reduce(Schedule& schedule, const Topology& ranks, uint64_t count);

/// After round k a rank has heard, at some remove, from the 2^k ranks before it.
void dissemination_barrier(Schedule& schedule, const Topology& ranks);

// In one round, each rank reads what it needs from where that is.
void direct_reduce(Schedule& schedule, const Topology& ranks, uint64_t count, int root);
void direct_reduce_scatter(Schedule& schedule, const Topology& ranks, const Partition& input);
void direct_broadcast(Schedule& schedule, const Topology& ranks, uint64_t count, int root);
void direct_all_gather(Schedule& schedule, const Topology& ranks, const Partition& output);
void direct_all_to_all(Schedule& schedule, const Topology& ranks, const Partition& input,
                       const Partition& output);
void direct_gather(Schedule& schedule, const Topology& ranks, const Partition& output, int root);
void direct_scatter(Schedule& schedule, const Topology& ranks, const Partition& input, int root);

}  // namespace xfer::impl
