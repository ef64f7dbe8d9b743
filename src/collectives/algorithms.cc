#include "collectives/algorithms.h"

#include <algorithm>

#include "core/sizes.h"
#include "quant/format.h"

namespace xfer::impl {

void one_shot_all_reduce(Schedule& schedule, const Topology& ranks, uint64_t count) {
  const Slice input{Area::kInput, 0, count};
  schedule.send(ranks.others(), input).overwritten_early = true;
  schedule.reduce(ranks.everyone(), input, {Area::kOutput, 0, count});
}

void two_shot_all_reduce(Schedule& schedule, const Topology& ranks, uint64_t count) {
  const uint64_t share = round_up(divide_up(count, ranks.size()), kLargeGroup);
  const auto part = [&](Area area, int owner) {
    const uint64_t first = std::min(owner * share, count);
    return Slice{area, first, std::min(share, count - first)};
  };
  // In place too, a peer has read its part of the input before its result can overwrite it.
  for (const int peer : ranks.others()) schedule.send(ranks.only(peer), part(Area::kInput, peer));
  schedule.reduce(ranks.everyone(), part(Area::kInput, ranks.rank()),
                  part(Area::kOutput, ranks.rank()));
  schedule.send(ranks.others(), part(Area::kOutput, ranks.rank()));
  for (const int peer : ranks.others()) schedule.copy(ranks.only(peer), part(Area::kOutput, peer));
}

void direct_reduce_scatter(Schedule& schedule, const Topology& ranks, uint64_t count_per_rank) {
  const auto part = [&](int owner) {
    return Slice{Area::kInput, owner * count_per_rank, count_per_rank};
  };
  for (const int peer : ranks.others()) schedule.send(ranks.only(peer), part(peer));
  schedule.reduce(ranks.everyone(), part(ranks.rank()), {Area::kOutput, 0, count_per_rank});
}

void dissemination_barrier(Schedule& schedule, const Topology& ranks) {
  for (int distance = 1; distance < ranks.size(); distance *= 2) {
    schedule.send(ranks.only(ranks.after(distance)), {});
    schedule.copy(ranks.only(ranks.after(-distance)), {});
  }
}

}  // namespace xfer::impl
