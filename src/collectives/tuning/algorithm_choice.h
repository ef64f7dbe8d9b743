#pragma once

#include <cstddef>
#include <functional>

#include "collectives/call.h"
#include "collectives/tuning/staging_layout.h"
#include "membership/topology.h"

namespace xfer::impl {

/// The algorithm that runs a collective, and whether it runs flat or hierarchically (by host).
struct AlgorithmChoice {
  /// Runs among all ranks, or among the hosts if `by_host` is set. Never auto or hierarchical.
  Algorithm algorithm = Algorithm::kOneShot;
  bool by_host = false;
  /// For an all-reduce by host: reduce in rank order. With two_shot there are no partial results,
  /// and with chain each host continues those of the host before it.
  bool keeps_order = false;

  bool is_chain() const { return keeps_order && algorithm == Algorithm::kChain; }

  /// The most chunks that a rank stages, or fetches for one reduction, in a pipeline step.
  size_t chunks_per_pipeline_step(Operation operation, const Topology& ranks) const;
  /// The chunk size in elements: whole groups, and the same on all ranks. 0 if the staging buffer
  /// is too small.
  uint64_t chunk(const CollectiveDesc& desc, const Topology& ranks,
                 const StagingLayout& layout) const;
  /// The chunks per tile in a reduction of a whole array. By host, this is also the number of
  /// rails: the ranks of each host that communicate across the network.
  int chunks_in_a_tile(const CollectiveDesc& desc, const Topology& ranks) const;

  bool operator==(const AlgorithmChoice&) const = default;
};

/// Whether a reduction need not go in rank order.
bool may_reorder(const Reduction& reduction, ReductionOrder order);

/// Calls `consider` on each algorithm that gives a correct result and fits the staging buffer.
void for_each_algorithm(const CollectiveDesc& desc, const Topology& ranks, ReductionOrder order,
                        const StagingLayout& layout,
                        const std::function<void(const AlgorithmChoice&)>& consider);

/// Returns the cheapest algorithm that the settings allow. The choice is the same on all ranks and
/// in every run.
AlgorithmChoice choose_algorithm(const CollectiveDesc& desc, const Topology& ranks,
                                 const Settings& settings, const StagingLayout& layout);

}  // namespace xfer::impl
