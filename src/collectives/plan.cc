#include "collectives/plan.h"

#include <algorithm>

#include "collectives/algorithms.h"

namespace xfer::impl {
namespace {

// Nanoseconds, between cores of one host.
constexpr double kRound = 1000;        // A message's way, and the wait for the slowest rank.
constexpr double kMessage = 40;        // Handling one on both sides.
constexpr double kRemoteByte = 0.08;   // Reading from another core's cache.
constexpr double kOperandByte = 0.03;  // A kernel's work on an operand, or on its result.

constexpr size_t kSmallestWindow = 256 * kKiB;

Encoding encoding_of(Area area, const Reduction& reduction) {
  return area == Area::kInput ? reduction.input : Encoding::plain(reduction.output);
}

void write_schedule(Schedule& schedule, const Call& call, const Topology& ranks, bool two_shot) {
  const auto& [operation, reduction, count, root] = call.shape;
  switch (operation) {
    case Operation::kBarrier: dissemination_barrier(schedule, ranks); break;
    case Operation::kAllReduce:
    case Operation::kQuantAllReduce:
      (two_shot ? two_shot_all_reduce : one_shot_all_reduce)(schedule, ranks, count);
      break;
    case Operation::kReduce: direct_reduce(schedule, ranks, count, root); break;
    case Operation::kQuantReduceScatter:
    case Operation::kReduceScatter:
    case Operation::kReduceScatterV:
      direct_reduce_scatter(schedule, ranks, call.input_parts);
      break;
    case Operation::kBroadcast: direct_broadcast(schedule, ranks, count, root); break;
    case Operation::kAllGather:
    case Operation::kAllGatherV: direct_all_gather(schedule, ranks, call.output_parts); break;
    case Operation::kAllToAll:
    case Operation::kAllToAllV:
      direct_all_to_all(schedule, ranks, call.input_parts, call.output_parts);
      break;
    case Operation::kGather: direct_gather(schedule, ranks, call.output_parts, root); break;
    case Operation::kScatter: direct_scatter(schedule, ranks, call.input_parts, root); break;
  }
}

bool takes_two_shots(const Shape& shape, int ranks, Algorithm forced) {
  if (shape.operation != Operation::kAllReduce && shape.operation != Operation::kQuantAllReduce) {
    return false;
  }
  return (forced == Algorithm::kAuto ? cheapest_all_reduce(shape, ranks) : forced) ==
         Algorithm::kTwoShot;
}

}  // namespace

Algorithm cheapest_all_reduce(const Shape& shape, int ranks) {
  const auto n = static_cast<double>(ranks);
  const auto in = static_cast<double>(shape.reduction.input.bytes(shape.count));
  const auto out = static_cast<double>(bytes_of(shape.reduction.output, shape.count));
  const double round = kRound + ((n - 1) * kMessage);
  const double reduce_all = ((n - 1) * in * kRemoteByte) + (((n * in) + out) * kOperandByte);
  const double collect = (n - 1) / n * out * (kRemoteByte + kOperandByte);
  const double one_shot = round + reduce_all;
  const double two_shot = (2 * round) + (reduce_all / n) + collect;
  return two_shot < one_shot ? Algorithm::kTwoShot : Algorithm::kOneShot;
}

void Plan::make(const Call& call, const Topology& ranks, const Budget& budget, Algorithm forced) {
  const Shape& shape = call.shape;
  const bool two_shot = takes_two_shots(shape, ranks.size(), forced);
  schedule.clear();
  write_schedule(schedule, call, ranks, two_shot);

  if (ranks.size() > 1 && !schedule.first_round_has(true, ranks.after(1))) {
    schedule.announce(ranks.only(ranks.after(1)));
  }
  expects_announcement = ranks.size() > 1 && !schedule.first_round_has(false, ranks.after(-1));

  // The widest thing that any rank sends sets the chunk.
  const uint64_t group_bytes =
      std::max(shape.reduction.input.bytes(kLargeGroup),
               two_shot ? bytes_of(shape.reduction.output, kLargeGroup) : 0);
  chunk = budget.message / group_bytes * kLargeGroup;

  ticks = 0;
  forwarded_lag = 0;
  size_t staged_per_tick = 0;
  for (const Step& step : schedule.steps()) {
    ticks = std::max(ticks, step.lag + std::max<uint64_t>(1, divide_up(step.count(), chunk)));
    if (step.kind != Step::kSend) continue;
    const uint64_t elements = std::min(step.count(), chunk) + kLargeGroup;
    staged_per_tick += encoding_of(step.from.area, shape.reduction).bytes(elements) + (2 * kApart);
    if (step.from.area == Area::kOutput) forwarded_lag = step.lag;
  }
  window = std::max(kSmallestWindow, 4 * staged_per_tick);
}

}  // namespace xfer::impl
