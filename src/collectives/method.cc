#include "collectives/method.h"

#include <limits>

#include "collectives/algorithms/rooted.h"
#include "collectives/cost_model.h"

namespace xfer::impl {
namespace {

using enum Algorithm;

/// Two ticks' messages must fit a channel, beside a few others.
constexpr int kMaxRelayed = (Outbox::kCells / 2) - 8;

/// Elements from which a compressed broadcast goes down a chain.
constexpr uint64_t kLongBroadcast = 1 << 20;

bool has_room_to_relay(const Topology& ranks) {
  return (ranks.hosts() - 1) * divide_up(ranks.largest_host(), ranks.smallest_host()) <=
         kMaxRelayed;
}

/// Here the method changes the result, which therefore must not depend on the size.
Method compressed_method(const Shape& shape, const Topology& ranks, const Settings& settings,
                         const Budget& budget) {
  const Algorithm forced = settings.algorithm;
  if (shape.operation == Operation::kBroadcast) {
    return {forced == kChain || (forced != kTree && shape.count >= kLongBroadcast) ? kChain
                                                                                   : kTree};
  }
  const auto among = [&](int members, bool by_host) {
    const bool splits = shape.operation == Operation::kAllReduce &&
                        (forced == kTwoShot || (forced != kOneShot && members > 2));
    return Method{splits ? kTwoShot : kOneShot, by_host};
  };
  const Method by_host = among(ranks.hosts(), true);
  const bool has_levels = ranks.hosts() > 1 && ranks.largest_host() > 1;
  // A host's own maximum would hide an infinity that has to spoil its group.
  const bool adds = shape.reduction.op == XFER_SUM || shape.reduction.op == XFER_AVG;
  const bool is_allowed = takes_op(shape.operation)
                              ? adds && settings.reduction_order != ReductionOrder::kRank
                              : shape.operation == Operation::kAllGather;
  const bool fits = (shape.operation == Operation::kAllReduce || has_room_to_relay(ranks)) &&
                    budget.message(by_host.chunks_in_a_tick(shape.operation, ranks)) > 0;
  return has_levels && is_allowed && fits ? by_host : among(ranks.size(), false);
}

/// Calls `consider` on each method that gives a right result.
template <class Consider>
void for_each_method(const Shape& shape, const Topology& ranks, bool reorders, Consider consider) {
  const bool has_levels = ranks.hosts() > 1 && ranks.largest_host() > 1;
  const auto flat_and_by_host = [&](Algorithm algorithm, bool flat, bool by_host) {
    if (flat) consider({algorithm});
    if (by_host && has_levels) consider({algorithm, true});
  };
  const bool can_relay = has_room_to_relay(ranks);
  switch (shape.operation) {
    case Operation::kBarrier: flat_and_by_host(kTree, true, true); break;
    case Operation::kAllReduce:
    case Operation::kQuantAllReduce:
      if (has_levels) consider({kTwoShot, true, true});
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
    case Operation::kAllGatherV: flat_and_by_host(kOneShot, true, can_relay); break;
    default: consider({}); break;
  }
}

}  // namespace

bool may_reorder(const Reduction& reduction, ReductionOrder order) {
  const xfer_dtype type = reduction.input.element;
  const bool is_exact = (!reduction.input.is_quantized() && is_plain_integer(type)) ||
                        reduction.op == XFER_MAX || reduction.op == XFER_MIN;
  return is_exact || order == ReductionOrder::kAny ||
         (order == ReductionOrder::kAuto && (type == XFER_FP32 || type == XFER_FP64));
}

size_t Method::chunks_in_a_tick(Operation operation, const Topology& ranks) const {
  const int size = ranks.size();
  if (!by_host) return algorithm <= kTwoShot ? size : tree_depth(size) + 2;
  if (keeps_order || operation == Operation::kAllGather || operation == Operation::kAllGatherV) {
    return size + 2;
  }
  if (takes_op(operation) && operation != Operation::kAllReduce &&
      operation != Operation::kQuantAllReduce && operation != Operation::kReduce) {
    return 2 * static_cast<size_t>(size);
  }
  return ranks.largest_host() + (algorithm <= kTwoShot ? ranks.hosts() : tree_depth(size)) + 3;
}

Method choose_method(const Shape& shape, const Topology& ranks, const Settings& settings,
                     const Budget& budget) {
  if (shape.compression.is_on()) return compressed_method(shape, ranks, settings, budget);
  const bool reorders = may_reorder(shape.reduction, settings.reduction_order);
  Method best;
  std::pair<bool, double> lowest(true, std::numeric_limits<double>::infinity());
  const auto consider = [&](const Method& method) {
    // Where both are allowed, hierarchical means partial sums by host.
    const bool is_forced =
        settings.algorithm == (method.by_host ? kHierarchical : method.algorithm) &&
        !(method.keeps_order && reorders);
    // Within one host peers read side by side, and rank order costs nothing.
    const bool is_needless = ranks.hosts() == 1 && method.algorithm > kTwoShot;
    if ((is_needless && !is_forced && shape.operation != Operation::kBarrier) ||
        budget.message(method.chunks_in_a_tick(shape.operation, ranks)) == 0) {
      return;
    }
    const std::pair rating(!is_forced, cost_of(method, shape, ranks, settings.chunk_size));
    if (rating >= lowest) return;
    lowest = rating;
    best = method;
  };
  for_each_method(shape, ranks, reorders, consider);
  return best;
}

xfer_dtype partial_type_of(const Reduction& reduction) {
  const bool is_half = reduction.output == XFER_FP16 || reduction.output == XFER_BF16;
  return is_half ? XFER_FP32 : reduction.output;
}

}  // namespace xfer::impl
