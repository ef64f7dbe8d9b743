#pragma once

// Each algorithm writes one rank's schedule for one tile.

#include <cstdint>
#include <functional>

#include "collectives/algorithms/team.h"
#include "core/settings.h"

namespace xfer::impl {

/// Leaves all members the reduction of their `from` in `to`.
///
/// one_shot: every member reads all operands whole, in one round.
/// two_shot: each reduces a part, then collects the others' parts. There is less to read.
/// tree: recursive doubling, with a message in each of log2 n rounds. Not in the members' order.
/// halving: pairs reduce ever smaller halves, then collect them. The bytes of two_shot, and the
/// peers and the bits of tree.
void all_reduce(Schedule& schedule, Algorithm algorithm, const Team& team, Slice from, Slice to);

/// How many rounds that takes.
uint32_t all_reduce_rounds(Algorithm algorithm, int members);

/// How many of the members work in pairs, in tree and halving.
int power_of_two_in(int members);

/// The first `rails` ranks of each host reduce a share of its operands each, all-reduce that with
/// their like on the other hosts by `algorithm`, and hand it round. One array crosses for a host.
void all_reduce_by_host(Schedule& schedule, Algorithm algorithm, const Topology& ranks, int rails,
                        uint64_t count);

/// In rank order: the operands go straight to the ranks that reduce them, as in two_shot, but a
/// result crosses to each host only once.
void ordered_all_reduce_by_host(Schedule& schedule, const Topology& ranks, int rails,
                                uint64_t count);

/// After round k a rank has heard, at some remove, from the 2^k ranks before it.
void dissemination_barrier(Schedule& schedule, const Topology& ranks);

/// The first and last rounds of all_reduce_by_host(). Between them `across` takes so many, to get
/// from a rail's partial results to its share of the output.
void within_hosts(Schedule& schedule, const Topology& ranks, int rails, uint64_t count,
                  uint32_t rounds,
                  const std::function<void(const Team&, Slice from, Slice to)>& across);

}  // namespace xfer::impl
