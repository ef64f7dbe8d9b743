#pragma once

// Reduce and broadcast. Each algorithm writes one rank's schedule; those that reduce, for one tile.
// Within a team, `root` is a place.

#include <cstdint>

#include "collectives/algorithms/team.h"
#include "core/settings.h"

namespace xfer::impl {

/// one_shot: the root reads all operands.
/// two_shot: each member reduces a part, and the root collects them.
/// tree: half of those left pass their partial results on in each round. Not in the members' order.
void reduce(Schedule& schedule, Algorithm algorithm, const Team& team, int root, Slice from,
            Slice to);

/// The root's deputies reduce their hosts' operands, and then each other's by `algorithm`.
void reduce_by_host(Schedule& schedule, Algorithm algorithm, const Topology& ranks, int root,
                    uint64_t count);

/// one_shot: all members read the root's array.
/// tree: each passes it to two more.
/// chain: each passes it to the next, so that no link carries it twice.
void broadcast(Schedule& schedule, Algorithm algorithm, const Team& team, int root, uint64_t count);

/// To the root's deputies by `algorithm`, from which the rest of their hosts read.
void broadcast_by_host(Schedule& schedule, Algorithm algorithm, const Topology& ranks, int root,
                       uint64_t count);

/// How many rounds a binomial tree takes.
int tree_depth(int members);
int binary_tree_depth(int members);

}  // namespace xfer::impl
