#include "collectives/plan.h"

#include <algorithm>

#include "collectives/algorithms/all_reduce.h"
#include "collectives/algorithms/parted.h"
#include "collectives/algorithms/rooted.h"

namespace xfer::impl {
namespace {

constexpr size_t kSmallestWindow = 256 * kKiB;

/// A further rank of a host joins in the crossing only for this much.
constexpr size_t kSmallestRail = 32 * kKiB;

void write_all_reduce(Schedule& schedule, const Shape& shape, const Topology& ranks,
                      const Method& method) {
  if (!method.by_host) {
    const int chunks = method.algorithm == Algorithm::kTwoShot ? ranks.size() : 1;
    const uint64_t tile = schedule.cut_into_tiles(shape.count, chunks, kLargeGroup);
    all_reduce(schedule, method.algorithm, Team::of_all(ranks), in({0, tile}), out({0, tile}));
    return;
  }
  const auto rails = static_cast<int>(std::clamp<uint64_t>(
      bytes_of(shape.reduction.output, shape.count) / kSmallestRail, 1, ranks.smallest_host()));
  const uint64_t tile = schedule.cut_into_tiles(shape.count, rails, kLargeGroup);
  if (method.keeps_order) {
    ordered_all_reduce_by_host(schedule, ranks, rails, tile);
  } else {
    all_reduce_by_host(schedule, method.algorithm, ranks, rails, tile);
  }
}

void write_reduce(Schedule& schedule, const Shape& shape, const Topology& ranks,
                  const Method& method) {
  const bool is_wide = method.algorithm == Algorithm::kTwoShot && !method.by_host;
  const uint64_t tile =
      schedule.cut_into_tiles(shape.count, is_wide ? ranks.size() : 1, kLargeGroup);
  if (method.by_host) {
    reduce_by_host(schedule, method.algorithm, ranks, shape.root, tile);
  } else {
    reduce(schedule, method.algorithm, Team::of_all(ranks), shape.root, in({0, tile}),
           out({0, tile}));
  }
}

void write_schedule(Schedule& schedule, const Call& call, const Topology& ranks,
                    const Method& method) {
  const auto& [operation, reduction, count, root] = call.shape;
  switch (operation) {
    case Operation::kBarrier:
      method.by_host ? write_all_reduce(schedule, call.shape, ranks, method)
                     : dissemination_barrier(schedule, ranks);
      break;
    case Operation::kAllReduce:
    case Operation::kQuantAllReduce: write_all_reduce(schedule, call.shape, ranks, method); break;
    case Operation::kReduce: write_reduce(schedule, call.shape, ranks, method); break;
    case Operation::kQuantReduceScatter:
    case Operation::kReduceScatter:
    case Operation::kReduceScatterV:
      (method.by_host ? reduce_scatter_by_host : direct_reduce_scatter)(schedule, ranks,
                                                                        call.input_parts);
      break;
    case Operation::kBroadcast:
      method.by_host ? broadcast_by_host(schedule, method.algorithm, ranks, root, count)
                     : broadcast(schedule, method.algorithm, Team::of_all(ranks), root, count);
      break;
    case Operation::kAllGather:
    case Operation::kAllGatherV:
      (method.by_host ? all_gather_by_host : direct_all_gather)(schedule, ranks, call.output_parts);
      break;
    case Operation::kAllToAll:
    case Operation::kAllToAllV:
      direct_all_to_all(schedule, ranks, call.input_parts, call.output_parts);
      break;
    case Operation::kGather: direct_gather(schedule, ranks, call.output_parts, root); break;
    case Operation::kScatter: direct_scatter(schedule, ranks, call.input_parts, root); break;
  }
}

/// In elements: whole groups, and the same on all ranks. The widest thing that any sends sets it.
uint64_t chunk_for(const Shape& shape, const Topology& ranks, const Budget& budget,
                   const Method& method) {
  const Reduction& reduction = shape.reduction;
  const bool makes_partials = takes_op(shape.operation) && !method.keeps_order &&
                              (method.by_host || method.algorithm == Algorithm::kTree);
  uint64_t group_bytes = reduction.input.bytes(kLargeGroup);
  if (makes_partials || method.algorithm == Algorithm::kTwoShot) {
    const xfer_dtype sent = makes_partials ? partial_type_of(reduction) : reduction.output;
    group_bytes = std::max(group_bytes, bytes_of(sent, kLargeGroup));
  }
  return budget.message(method.chunks_in_a_tick(shape.operation, ranks)) / group_bytes *
         kLargeGroup;
}

}  // namespace

Encoding encoding_of(Area area, const Reduction& reduction) {
  if (area == Area::kInput) return reduction.input;
  return Encoding::plain(area == Area::kPartial ? partial_type_of(reduction) : reduction.output);
}

void Plan::make(const Call& call, const Topology& ranks, const Budget& budget,
                const Method& method) {
  schedule.clear(chunk_for(call.shape, ranks, budget, method));
  write_schedule(schedule, call, ranks, method);

  if (ranks.size() > 1 && !schedule.first_round_has(true, ranks.after(1))) {
    schedule.announce(ranks.only(ranks.after(1)));
  }
  expects_announcement = ranks.size() > 1 && !schedule.first_round_has(false, ranks.after(-1));

  const auto& [input, output, op] = call.shape.reduction;
  const Encoding partial = encoding_of(Area::kPartial, call.shape.reduction);
  const xfer_op partial_op = op == XFER_AVG ? XFER_SUM : op;
  reductions = {{{{{input, output, op}, {input, partial.element, partial_op}}},
                 {{{partial, output, op}, {partial, partial.element, partial_op}}}}};

  ticks = 0;
  forwarded_lag = 0;
  size_t staged_per_tick = 0;
  for (const Step& step : schedule.steps()) {
    ticks = std::max(ticks, step.lag + schedule.chunks_in(step.moved()));
    if (step.kind != Step::kSend) continue;
    const uint64_t elements = schedule.chunk_of(step.from, 0).count + kLargeGroup;
    staged_per_tick +=
        encoding_of(step.from.area, call.shape.reduction).bytes(elements) + (2 * kApart);
    if (step.from.area == Area::kOutput) forwarded_lag = step.lag;
  }
  window = std::max(kSmallestWindow, 4 * staged_per_tick);
}

}  // namespace xfer::impl
