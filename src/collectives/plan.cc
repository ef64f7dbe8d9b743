#include "collectives/plan.h"

#include <algorithm>

#include "collectives/algorithms.h"

namespace xfer::impl {
namespace {

// Nanoseconds, between cores of one host.
constexpr double kRound =
    1000;  // A message's way to its reader, and the wait for the slowest rank.
constexpr double kMessage = 40;        // Handling one on both sides.
constexpr double kRemoteByte = 0.08;   // Reading from another core's cache.
constexpr double kOperandByte = 0.03;  // A kernel's work on an operand, or on its result.

constexpr size_t kSmallestWindow = 256 * kKiB;

Encoding encoding_of(Area area, const Reduction& reduction) {
  return area == Area::kInput ? reduction.input : Encoding::plain(reduction.output);
}

/// Returns the bytes in a group of the widest thing that any rank sends.
uint64_t write_schedule(Schedule& schedule, const Shape& shape, const Topology& ranks,
                        Algorithm forced) {
  const uint64_t input = shape.reduction.input.bytes(kLargeGroup);
  switch (shape.operation) {
    case Operation::kBarrier: dissemination_barrier(schedule, ranks); return input;
    case Operation::kQuantReduceScatter:
      direct_reduce_scatter(schedule, ranks, shape.count);
      return input;
    case Operation::kAllReduce:
    case Operation::kQuantAllReduce: break;
  }
  const Algorithm algorithm =
      forced == Algorithm::kAuto ? cheapest_all_reduce(shape, ranks.size()) : forced;
  if (algorithm == Algorithm::kOneShot) {
    one_shot_all_reduce(schedule, ranks, shape.count);
    return input;
  }
  two_shot_all_reduce(schedule, ranks, shape.count);
  return std::max(input, bytes_of(shape.reduction.output, kLargeGroup));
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

void Plan::make(const Shape& shape, const Topology& ranks, const Budget& budget, Algorithm forced) {
  schedule.clear();
  chunk = budget.message / write_schedule(schedule, shape, ranks, forced) * kLargeGroup;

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
