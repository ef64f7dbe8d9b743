#include "collectives/algorithms.h"

#include <algorithm>

#include "core/sizes.h"
#include "quant/format.h"

namespace xfer::impl {
namespace {

Slice in(Extent extent) { return {Area::kInput, extent.first, extent.count}; }
Slice out(Extent extent) { return {Area::kOutput, extent.first, extent.count}; }

}  // namespace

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

void dissemination_barrier(Schedule& schedule, const Topology& ranks) {
  for (int distance = 1; distance < ranks.size(); distance *= 2) {
    schedule.send(ranks.only(ranks.after(distance)), {});
    schedule.copy(ranks.only(ranks.after(-distance)), {});
  }
}

void direct_reduce(Schedule& schedule, const Topology& ranks, uint64_t count, int root) {
  if (ranks.rank() == root) {
    schedule.reduce(ranks.everyone(), in({0, count}), out({0, count}));
  } else {
    schedule.send(ranks.only(root), in({0, count}));
  }
}

void direct_reduce_scatter(Schedule& schedule, const Topology& ranks, const Partition& input) {
  const Extent own = input[ranks.rank()];
  for (const int peer : ranks.others()) schedule.send(ranks.only(peer), in(input[peer]));
  schedule.reduce(ranks.everyone(), in(own), out({0, own.count}));
}

void direct_broadcast(Schedule& schedule, const Topology& ranks, uint64_t count, int root) {
  if (ranks.rank() == root) {
    schedule.send(ranks.others(), in({0, count}));
    schedule.keep(in({0, count}), out({0, count}));
  } else {
    schedule.copy(ranks.only(root), out({0, count}));
  }
}

void direct_all_gather(Schedule& schedule, const Topology& ranks, const Partition& output) {
  const Extent own = output[ranks.rank()];
  schedule.send(ranks.others(), in({0, own.count}));
  schedule.keep(in({0, own.count}), out(own));
  for (const int peer : ranks.others()) schedule.copy(ranks.only(peer), out(output[peer]));
}

void direct_all_to_all(Schedule& schedule, const Topology& ranks, const Partition& input,
                       const Partition& output) {
  for (const int peer : ranks.others()) {
    schedule.send(ranks.only(peer), in(input[peer])).overwritten_early = true;
  }
  schedule.keep(in(input[ranks.rank()]), out(output[ranks.rank()]));
  for (const int peer : ranks.others()) schedule.copy(ranks.only(peer), out(output[peer]));
}

void direct_gather(Schedule& schedule, const Topology& ranks, const Partition& output, int root) {
  const Extent own = output[ranks.rank()];
  if (ranks.rank() == root) {
    schedule.keep(in({0, own.count}), out(own));
    for (const int peer : ranks.others()) schedule.copy(ranks.only(peer), out(output[peer]));
  } else {
    schedule.send(ranks.only(root), in({0, own.count}));
  }
}

void direct_scatter(Schedule& schedule, const Topology& ranks, const Partition& input, int root) {
  const Extent own = input[ranks.rank()];
  if (ranks.rank() == root) {
    for (const int peer : ranks.others()) schedule.send(ranks.only(peer), in(input[peer]));
    schedule.keep(in(own), out({0, own.count}));
  } else {
    schedule.copy(ranks.only(root), out({0, own.count}));
  }
}

}  // namespace xfer::impl
