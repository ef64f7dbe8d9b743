#include "collectives/tuning/algorithm_choice.h"

#include <bit>
#include <limits>

#include "collectives/algorithms/relay_host_groups.h"
#include "collectives/algorithms/rooted.h"
#include "collectives/tuning/cost_model.h"

namespace xfer::impl {
namespace {

using enum Algorithm;

/// The fewest bytes for which another rank of a host is used as a rail across the network.
constexpr size_t kSmallestRail = 32 * kKiB;

/// A compressed broadcast of at least this many elements uses a chain.
constexpr uint64_t kLongBroadcast = 1 << 20;

/// A hop's latency, as the number of elements that the link carries in that time.
constexpr uint64_t kElementsInFlight = 8192;

/// The tile for a chain. Each hop takes the time of one tile, and each tile adds a latency. Their
/// sum is lowest at the geometric mean. Integer arithmetic keeps all ranks in agreement.
uint64_t tile_of_chain(uint64_t count, int hosts) {
  const uint64_t per_hop = divide_up(count, 2 * static_cast<uint64_t>(hosts));
  return uint64_t{1} << (std::bit_width(per_hop) + std::bit_width(kElementsInFlight)) / 2;
}

/// A compressed reduction's algorithm affects its result, so the choice must not depend on the
/// size.
AlgorithmChoice compressed_algorithm(const CollectiveDesc& desc, const Topology& ranks,
                                     const Settings& settings, const StagingLayout& layout) {
  const Algorithm forced = settings.algorithm;
  if (desc.operation == Operation::kBroadcast) {
    return {forced == kChain || (forced != kTree && desc.count >= kLongBroadcast) ? kChain : kTree};
  }
  const auto among = [&](int members, bool by_host) {
    const bool splits = desc.operation == Operation::kAllReduce &&
                        (forced == kTwoShot || (forced != kOneShot && members > 2));
    return AlgorithmChoice{splits ? kTwoShot : kOneShot, by_host};
  };
  const AlgorithmChoice by_host = among(ranks.hosts(), true);
  // A per-host maximum would hide an infinity that must invalidate its quantization group.
  const bool adds = desc.reduction.op == XFER_SUM || desc.reduction.op == XFER_AVG;
  const bool is_allowed = takes_op(desc.operation)
                              ? adds && settings.reduction_order != ReductionOrder::kRank
                              : desc.operation == Operation::kAllGather;
  const bool fits =
      (desc.operation == Operation::kAllReduce || RelayHostGroups(ranks).count() == 1) &&
      layout.message(by_host.chunks_per_pipeline_step(desc.operation, ranks)) > 0;
  return ranks.is_hierarchical() && is_allowed && fits ? by_host : among(ranks.size(), false);
}

template <class Consider>
void for_each_valid_algorithm(const CollectiveDesc& desc, const Topology& ranks, bool reorders,
                              Consider consider) {
  const auto flat_and_by_host = [&](Algorithm algorithm, bool flat, bool by_host) {
    if (flat) consider({algorithm});
    if (by_host && ranks.is_hierarchical()) consider({algorithm, true});
  };
  const bool can_relay = RelayHostGroups(ranks).count() > 0;
  switch (desc.operation) {
    case Operation::kBarrier: flat_and_by_host(kTree, true, true); break;
    case Operation::kAllReduce:
    case Operation::kQuantAllReduce:
      if (ranks.is_hierarchical()) consider({kTwoShot, true, true});
      if (ranks.hosts() > 1 && ranks.are_hosts_in_rank_order() &&
          !is_integer_average(desc.reduction))
        consider({kChain, true, true});
      flat_and_by_host(kHalving, reorders && ranks.size() > 2, reorders && ranks.hosts() > 2);
      [[fallthrough]];
    case Operation::kReduce:
      flat_and_by_host(kOneShot, true, reorders);
      flat_and_by_host(kTwoShot, true, reorders);
      flat_and_by_host(kTree, reorders && ranks.size() > 1, reorders);
      break;
    case Operation::kBroadcast:
      for (const Algorithm each : {kOneShot, kTree, kChain}) flat_and_by_host(each, true, true);
      break;
    case Operation::kQuantReduceScatter:
    case Operation::kReduceScatter:
    case Operation::kReduceScatterV: flat_and_by_host(kOneShot, true, reorders && can_relay); break;
    case Operation::kAllGather:
      if (ranks.size() > 2) consider({kTree});
      [[fallthrough]];
    case Operation::kAllGatherV: flat_and_by_host(kOneShot, true, can_relay); break;
    default: consider({}); break;
  }
}

bool is_needless(const AlgorithmChoice& choice, Operation operation, const Topology& ranks) {
  if (ranks.hosts() > 1 || operation == Operation::kBarrier) return false;
  // The root reads as much from its one peer in two shots as in one.
  if (operation == Operation::kReduce && ranks.size() == 2) return choice.algorithm != kOneShot;
  // Within one host, peers read in parallel, and rank order costs nothing.
  return choice.algorithm > kTwoShot;
}

}  // namespace

bool may_reorder(const Reduction& reduction, ReductionOrder order) {
  if (is_integer_average(reduction)) return false;
  const xfer_dtype type = reduction.input.element;
  const bool is_exact = (!reduction.input.is_quantized() && is_plain_integer(type)) ||
                        reduction.op == XFER_MAX || reduction.op == XFER_MIN;
  return is_exact || order == ReductionOrder::kAny ||
         (order == ReductionOrder::kAuto && (type == XFER_FP32 || type == XFER_FP64));
}

size_t AlgorithmChoice::chunks_per_pipeline_step(Operation operation, const Topology& ranks) const {
  const int size = ranks.size();
  if (!by_host) return algorithm <= kTwoShot ? size : tree_depth(size) + 2;
  if (is_chain()) return ranks.largest_host() + 3;
  // The pieces add up to one chunk per rail. The factor of 2 allows for rounding them up to groups.
  if (keeps_order) return std::min(size + 2, 2 * (ranks.largest_host() + 3));
  if (operation == Operation::kAllGather || operation == Operation::kAllGatherV) {
    return RelayHostGroups(ranks).max_ranks() + 2;
  }
  if (takes_op(operation) && !reduces_whole_array(operation)) {
    return 2 * static_cast<size_t>(RelayHostGroups(ranks).max_ranks());
  }
  return ranks.largest_host() + (algorithm <= kTwoShot ? ranks.hosts() : tree_depth(size)) + 3;
}

// The widest encoding that any rank sends determines the chunk.
uint64_t AlgorithmChoice::chunk(const CollectiveDesc& desc, const Topology& ranks,
                                const StagingLayout& layout) const {
  const Reduction& reduction = desc.reduction;
  const bool makes_partials =
      is_chain() || (takes_op(desc.operation) && !keeps_order && (by_host || algorithm > kTwoShot));
  uint64_t group_bytes = reduction.input.bytes(kLargeGroup);
  if (makes_partials || algorithm == kTwoShot) {
    const xfer_dtype sent = makes_partials ? partial_type_of(reduction) : reduction.output;
    group_bytes = std::max(group_bytes, bytes_of(sent, kLargeGroup));
  }
  if (desc.compression.is_on()) {
    // A compressed call sends narrower data still, but its scratch holds a chunk of fp32.
    group_bytes = bytes_of(by_host || ranks.size() == 1 ? XFER_FP32 : XFER_BF16, kLargeGroup);
  }
  const uint64_t most =
      layout.message(chunks_per_pipeline_step(desc.operation, ranks)) / group_bytes * kLargeGroup;
  // A message's slack makes room for one span, even of fp32.
  if (desc.compression.format.has_spans && most > 0)
    return std::max<uint64_t>(kTensorSpan, round_down(most, kTensorSpan));
  if (!is_chain()) return most;
  const uint64_t share =
      divide_up(tile_of_chain(desc.count, ranks.hosts()), chunks_in_a_tile(desc, ranks));
  return std::min(most, round_up(share, kLargeGroup));
}

int AlgorithmChoice::chunks_in_a_tile(const CollectiveDesc& desc, const Topology& ranks) const {
  if (!by_host) return algorithm == kTwoShot ? ranks.size() : 1;
  if (desc.operation == Operation::kReduce) return 1;
  return static_cast<int>(std::clamp<uint64_t>(
      bytes_of(desc.reduction.output, desc.count) / kSmallestRail, 1, ranks.smallest_host()));
}

void for_each_algorithm(const CollectiveDesc& desc, const Topology& ranks, ReductionOrder order,
                        const StagingLayout& layout,
                        const std::function<void(const AlgorithmChoice&)>& consider) {
  const bool reorders = may_reorder(desc.reduction, order);
  for_each_valid_algorithm(desc, ranks, reorders, [&](const AlgorithmChoice& choice) {
    const bool is_one_chunk = desc.operation == Operation::kAllGather && choice.algorithm == kTree;
    const uint64_t least = is_one_chunk ? desc.count * ranks.size() : 0;
    if (choice.chunk(desc, ranks, layout) >= std::max<uint64_t>(least, 1)) consider(choice);
  });
}

AlgorithmChoice choose_algorithm(const CollectiveDesc& desc, const Topology& ranks,
                                 const Settings& settings, const StagingLayout& layout) {
  if (desc.compression.is_on()) return compressed_algorithm(desc, ranks, settings, layout);
  const bool reorders = may_reorder(desc.reduction, settings.reduction_order);
  AlgorithmChoice best;
  std::pair<bool, double> lowest(true, std::numeric_limits<double>::infinity());
  const auto consider = [&](const AlgorithmChoice& choice) {
    // Where both are allowed, hierarchical means partial sums by host.
    const bool is_forced =
        choice.is_chain()
            ? settings.algorithm == kChain
            : settings.algorithm == (choice.by_host ? kHierarchical : choice.algorithm) &&
                  !(choice.keeps_order && reorders);
    if (!is_forced && is_needless(choice, desc.operation, ranks)) return;
    const std::pair rating(!is_forced, cost_of(choice, desc, ranks, layout));
    if (rating >= lowest) return;
    lowest = rating;
    best = choice;
  };
  for_each_algorithm(desc, ranks, settings.reduction_order, layout, std::ref(consider));
  return best;
}

}  // namespace xfer::impl
