#include "collectives/engine/plan.h"

#include <algorithm>

#include "collectives/algorithms/all_reduce.h"
#include "collectives/algorithms/compressed.h"
#include "collectives/algorithms/experts.h"
#include "collectives/algorithms/rooted.h"
#include "collectives/algorithms/scatter_gather.h"

namespace xfer::impl {
namespace {

void write_all_reduce(Schedule& schedule, const CollectiveDesc& desc, const Topology& ranks,
                      const AlgorithmChoice& choice) {
  const bool is_compressed = desc.compression.is_on();
  const auto compressed = [&](const Team& team, Slice from, Slice to) {
    compressed_all_reduce(schedule, desc, choice.algorithm, team, from, to);
  };
  const int rails = choice.chunks_in_a_tile(desc, ranks);
  const uint64_t tile = schedule.cut_into_tiles(desc.count, rails);
  if (!choice.by_host) {
    const Team all = Team::of_all(ranks);
    is_compressed ? compressed(all, in({0, tile}), out({0, tile}))
                  : all_reduce(schedule, choice.algorithm, all, in({0, tile}), out({0, tile}));
  } else if (is_compressed) {
    within_hosts(schedule, ranks, rails, tile, all_reduce_rounds(choice.algorithm, ranks.hosts()),
                 std::ref(compressed));
  } else if (choice.is_chain()) {
    chained_all_reduce(schedule, ranks, rails, tile);
  } else if (choice.keeps_order) {
    ordered_all_reduce_by_host(schedule, ranks, rails, tile);
  } else {
    all_reduce_by_host(schedule, choice.algorithm, ranks, rails, tile);
  }
}

void write_reduce(Schedule& schedule, const CollectiveDesc& desc, const Topology& ranks,
                  const AlgorithmChoice& choice) {
  const uint64_t tile = schedule.cut_into_tiles(desc.count, choice.chunks_in_a_tile(desc, ranks));
  if (choice.by_host) {
    reduce_by_host(schedule, choice.algorithm, ranks, desc.root, tile);
  } else {
    reduce(schedule, choice.algorithm, Team::of_all(ranks), desc.root, in({0, tile}),
           out({0, tile}));
  }
}

void write_compressed(Schedule& schedule, const Call& call, const Topology& ranks,
                      const AlgorithmChoice& choice) {
  switch (call.desc.operation) {
    case Operation::kAllReduce: write_all_reduce(schedule, call.desc, ranks, choice); break;
    case Operation::kReduceScatter:
      compressed_reduce_scatter(schedule, call, ranks, choice.by_host);
      break;
    case Operation::kAllGather: compressed_all_gather(schedule, call, ranks, choice.by_host); break;
    case Operation::kBroadcast:
      compressed_broadcast(schedule, call.desc, choice.algorithm, ranks);
      break;
    default: compressed_all_to_all(schedule, call, ranks); break;
  }
}

void write_schedule(Schedule& schedule, const Call& call, const Topology& ranks,
                    const AlgorithmChoice& choice) {
  const uint64_t count = call.desc.count;
  const int root = call.desc.root;
  switch (call.desc.operation) {
    case Operation::kBarrier:
      choice.by_host ? write_all_reduce(schedule, call.desc, ranks, choice)
                     : dissemination_barrier(schedule, ranks);
      break;
    case Operation::kAllReduce:
    case Operation::kQuantAllReduce: write_all_reduce(schedule, call.desc, ranks, choice); break;
    case Operation::kReduce: write_reduce(schedule, call.desc, ranks, choice); break;
    case Operation::kQuantReduceScatter:
    case Operation::kReduceScatter:
    case Operation::kReduceScatterV:
      (choice.by_host ? reduce_scatter_by_host : direct_reduce_scatter)(schedule, ranks,
                                                                        call.input_parts);
      break;
    case Operation::kBroadcast:
      choice.by_host ? broadcast_by_host(schedule, choice.algorithm, ranks, root, count)
                     : broadcast(schedule, choice.algorithm, Team::of_all(ranks), root, count);
      break;
    case Operation::kStreamSetUp:
    case Operation::kAllGather:
    case Operation::kAllGatherV:
      if (choice.algorithm == Algorithm::kTree) {
        doubling_all_gather(schedule, ranks, count);
      } else {
        (choice.by_host ? all_gather_by_host : direct_all_gather)(schedule, ranks,
                                                                  call.output_parts);
      }
      break;
    case Operation::kAllToAll:
    case Operation::kAllToAllV:
      direct_all_to_all(schedule, ranks, call.input_parts, call.output_parts);
      break;
    case Operation::kGather: direct_gather(schedule, ranks, call.output_parts, root); break;
    case Operation::kScatter: direct_scatter(schedule, ranks, call.input_parts, root); break;
    case Operation::kRoute:
    case Operation::kDispatch:
    case Operation::kCombine: break;  // See Plan::make_routed().
  }
}

/// Partial sums carry the factor of the whole average, and the last reduction divides.
Average average_of(const Step& step, const CollectiveDesc& desc, int ranks, bool by_host) {
  const Average whole = Average::of(ranks, desc.reduction.output);
  const bool from_partial = step.from.area == Area::kPartial;
  if (step.to.area == Area::kPartial) return {from_partial ? 1 : whole.factor, 1};
  if (from_partial) return {1, whole.divisor};
  if (step.from.area != Area::kPacked || !by_host) return whole;
  // Quantizing may have rounded the hosts' partial sums up, so their sum needs its own factor.
  const float factor = Average::of(step.peers.size(), XFER_FP32).factor;
  return {factor, whole.divisor * factor};
}

Reduction reduction_of(const Step& step, const CollectiveDesc& desc, const Average& average) {
  const xfer_op op = desc.reduction.op;
  const bool only_adds = step.kind == Step::kDecode ||
                         (op == XFER_AVG && step.to.area == Area::kPartial && average.factor == 1);
  return {encoding_of(step.from.area, desc), encoding_of(step.to.area, desc).element,
          only_adds ? XFER_SUM : op};
}

}  // namespace

Encoding encoding_of(Area area, const CollectiveDesc& desc) {
  switch (area) {
    case Area::kInput: return desc.reduction.input;
    case Area::kPacked: return desc.compression.format;
    case Area::kPartial:
    case Area::kExact: return Encoding::plain(partial_type_of(desc.reduction));
    default: return Encoding::plain(desc.reduction.output);
  }
}

ChunkLocation Plan::location_of(const Slice& whole, uint64_t chunk,
                                const CollectiveDesc& desc) const {
  const Slice slice = schedule.chunk_of(whole, chunk);
  if (slice.count == 0) return {};
  const Encoding held = encoding_of(slice.area, desc);
  if (slice.is_scratch()) {
    const std::array bytes = {held.element_bytes(slice.count), held.scale_bytes(slice.count)};
    if (slice.scratch_offset == Slice::kInMessage)
      return {ChunkLocation::kMessage, 0, slice.count, {}, bytes};
    const uint64_t element = (chunk % 2 * schedule.scratch_size()) + slice.scratch_offset;
    const size_t offset = bytes_of(partial_type_of(desc.reduction), element);
    // Elements and scales are contiguous, as a StreamChannel delivers them.
    return {ChunkLocation::kScratch, 0, slice.count, {offset, offset + bytes[0]}, bytes};
  }
  const uint32_t group_offset = held.offset_in_group(slice.first);
  const uint64_t first = slice.first - group_offset;
  return {slice.area == Area::kInput ? ChunkLocation::kInput : ChunkLocation::kOutput,
          group_offset,
          slice.count,
          {held.element_bytes(first), held.scale_offset(first)},
          {held.element_bytes(slice.count + group_offset),
           held.scale_bytes(slice.count + group_offset)}};
}

void Plan::make(const Call& call, const Topology& ranks, const AlgorithmChoice& chosen,
                uint64_t chunk, size_t ring_bytes) {
  choice = chosen;
  schedule.clear(chunk, call.desc.compression.format.unit());
  (call.desc.compression.is_on() ? write_compressed : write_schedule)(schedule, call, ranks,
                                                                      choice);
  add_announcement(ranks);

  prepared.clear();
  is_one_chunk = true;
  pipeline_steps = 0;
  forwarded_stage_offset = 0;
  const Encoding& input = call.desc.reduction.input;
  scale_scratch_bytes = 0;
  size_t staged_per_pipeline_step = 0;
  for (const Step& step : schedule.steps()) {
    const Average average = average_of(step, call.desc, ranks.size(), choice.by_host);
    prepared.push_back({reduction_of(step, call.desc, average), average,
                        location_of(step.from, 0, call.desc), location_of(step.to, 0, call.desc)});
    if (schedule.chunks_in(step.moved()) > 1) is_one_chunk = false;
    if (input.has_one_tensor_scale() && (!is_one_chunk || prepared.back().from.offsets[1] > 0))
      scale_scratch_bytes = input.scale_bytes(chunk + kLargeGroup);
    pipeline_steps = std::max(pipeline_steps, schedule.pipeline_steps_for(step));
    if (step.kind != Step::kSend) continue;
    const uint64_t elements = prepared.back().from.count + kLargeGroup;
    staged_per_pipeline_step +=
        encoding_of(step.from.area, call.desc).bytes(elements) + (2 * kFalseSharingDistance);
    if (step.from.area == Area::kOutput) forwarded_stage_offset = step.stage_offset;
  }
  is_one_round = is_one_chunk && !has_varying_counts(call.desc.operation) &&
                 !call.desc.compression.is_on() && scratch_bytes(call.desc) == 0 &&
                 !choice.is_chain() && std::ranges::all_of(schedule.steps(), [](const Step& step) {
                   return step.is_in_first_round() || step.kind == Step::kLocalCopy;
                 });
  choose_window(divide_up(staged_per_pipeline_step, std::max(1U, schedule.period() - 1)),
                ring_bytes);
}

void Plan::make_routed(const Call& call, const Topology& ranks, size_t ring_bytes) {
  const Routing& routing = *call.routed->routing;
  const Operation operation = call.desc.operation;
  choice = {Algorithm::kOneShot, operation == Operation::kDispatch && ranks.is_hierarchical()};
  schedule.clear(1, 1);
  if (operation == Operation::kDispatch) {
    dispatch(schedule, ranks, routing, rows, exchanges_routes);
  } else if (operation == Operation::kCombine) {
    combine(schedule, ranks, routing, rows);
  } else if (exchanges_routes) {
    exchange_routes(schedule, ranks, routing, rows);
  }
  schedule.order_routed();
  add_announcement(ranks);

  pipeline_steps = 0;
  // All the load may fall in one turn.
  std::vector<size_t> staged_in_turn(schedule.period());
  for (const Step& step : schedule.steps()) {
    pipeline_steps = std::max(pipeline_steps, schedule.pipeline_steps_for(step));
    size_t& staged = staged_in_turn[step.stage_offset % schedule.period()];
    if (step.kind == Step::kSendRoutes) {
      const uint64_t pairs = routing.outgoing.list_for(step.peers[0]).header.pairs;
      staged += (std::min(pairs, rows.pairs_in_chunk) * sizeof(RouteList::Pair)) +
                (2 * kFalseSharingDistance);
    } else if ((step.sends() || step.kind == Step::kRelayTokens) && step.from.count > 0) {
      staged += rows.message_bytes + (2 * kFalseSharingDistance);
    }
  }
  choose_window(std::ranges::max(staged_in_turn), ring_bytes);
}

void Plan::add_announcement(const Topology& ranks) {
  if (ranks.size() > 1 && !schedule.first_round_has(true, ranks.after(1))) {
    schedule.announce(ranks.only(ranks.after(1)));
  }
  expects_announcement = ranks.size() > 1 && !schedule.first_round_has(false, ranks.after(-1));
}

void Plan::choose_window(size_t staged_per_pipeline_step, size_t ring_bytes) {
  const size_t needed = 4 * staged_per_pipeline_step;
  window = needed <= kSmallestWindow
               ? kSmallestWindow
               : std::max(needed, std::min(kSmallestPooledWindow, ring_bytes));
}

}  // namespace xfer::impl
