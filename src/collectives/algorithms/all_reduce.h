#pragma once

// Each algorithm writes one rank's schedule for one tile.

#include <cstdint>
#include <functional>

#include "collectives/algorithms/team.h"
#include "core/settings.h"

namespace xfer::impl {

/// Reduces all members' `from` into every member's `to`.
///
/// - one_shot: every member reads all operands in full, in one round.
/// - two_shot: each member reduces one share, then gathers the other shares. It reads fewer bytes.
/// - tree: recursive doubling, with one message in each of log2 n rounds. Not in member order.
/// - halving: pairs reduce ever smaller halves, then gather them. It moves as many bytes as
///   two_shot, with the same peers and the same result bits as tree.
void all_reduce(Schedule& schedule, Algorithm algorithm, const Team& team, Slice from, Slice to);

/// The number of rounds that all_reduce() takes.
uint32_t all_reduce_rounds(Algorithm algorithm, int members);

/// The largest power of two up to `members`: the members that pair up in tree and halving.
int power_of_two_in(int members);

/// Hierarchical all-reduce. The first `rails` ranks of each host each reduce one share of the
/// host's operands, all-reduce it with their rail peers by `algorithm`, and all-gather the results
/// within the host. Only one array per host crosses the network.
void all_reduce_by_host(Schedule& schedule, Algorithm algorithm, const Topology& ranks, int rails,
                        uint64_t count);

/// Hierarchical all-reduce in rank order. Operands go directly to the ranks that reduce them, as in
/// two_shot, but each result crosses the network only once per host.
void ordered_all_reduce_by_host(Schedule& schedule, const Topology& ranks, int rails,
                                uint64_t count);

/// All-reduce in rank order, for hosts whose ranks are consecutive. Each host continues the partial
/// results of the host before it. The last host rounds them, and the results go round the ring. It
/// sends as many bytes as all_reduce_by_host(), to two hosts, but takes two rounds for each host.
void chained_all_reduce(Schedule& schedule, const Topology& ranks, int rails, uint64_t count);

/// After round k, a rank knows that the 2^k ranks before it have entered the barrier.
void dissemination_barrier(Schedule& schedule, const Topology& ranks);

/// Writes the first and last rounds of all_reduce_by_host(), which stay within a host. Between
/// them, `across` takes `rounds` rounds to turn a rail's partial results into its share of the
/// output.
void within_hosts(Schedule& schedule, const Topology& ranks, int rails, uint64_t count,
                  uint32_t rounds,
                  const std::function<void(const Team&, Slice from, Slice to)>& across);

}  // namespace xfer::impl
