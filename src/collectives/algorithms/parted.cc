#include "collectives/algorithms/parted.h"

namespace xfer::impl {

void direct_reduce_scatter(Schedule& schedule, const Topology& ranks, const Partition& input) {
  const Extent own = input[ranks.rank()];
  for (const int peer : ranks.others()) schedule.send(ranks.only(peer), in(input[peer]));
  schedule.reduce(ranks.everyone(), in(own), out({0, own.count}));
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

void reduce_parts_within_host(Schedule& schedule, const Topology& ranks, const Partition& input,
                              const std::function<void(int owner, Slice partial)>& contribute) {
  const int rank = ranks.rank();
  const auto deputy = [&](int owner) { return ranks.deputy_of(owner, ranks.host_of(rank)); };
  for (const int owner : ranks.everyone()) {
    if (deputy(owner) != rank) schedule.send(ranks.only(deputy(owner)), in(input[owner]));
  }
  const size_t first_partial = schedule.steps().size();
  for (const int owner : ranks.everyone()) {
    if (deputy(owner) != rank) continue;
    schedule.reduce(ranks.own_host(), in(input[owner]),
                    schedule.scratch(Area::kPartial, in(input[owner])));
  }
  schedule.end_round();

  size_t next = first_partial;
  for (const int owner : ranks.everyone()) {
    if (deputy(owner) == rank) contribute(owner, schedule.steps()[next++].to);
  }
}

void reduce_scatter_by_host(Schedule& schedule, const Topology& ranks, const Partition& input) {
  const int rank = ranks.rank();
  Slice own;
  const auto contribute = [&](int owner, Slice partial) {
    if (owner == rank) own = partial;
    if (owner != rank) schedule.send(ranks.only(owner), partial);
  };
  reduce_parts_within_host(schedule, ranks, input, std::ref(contribute));
  schedule.reduce(Team::deputies_of(schedule, ranks, rank), own, out({0, own.count}));
}

void all_gather_by_host(Schedule& schedule, const Topology& ranks, const Partition& output) {
  const int rank = ranks.rank();
  const int host = ranks.host_of(rank);
  const auto is_remote = [&](int owner) { return ranks.host_of(owner) != host; };
  const std::span<const int> neighbours = Team::of_host(ranks).others(schedule);
  const Slice own = in({0, output[rank].count});

  schedule.send(Team(Team::deputies_of(schedule, ranks, rank), rank).others(schedule), own);
  schedule.send(neighbours, own);
  schedule.keep(own, out(output[rank]));
  for (const int owner : ranks.others()) {
    if (!is_remote(owner) || ranks.deputy_of(owner, host) == rank) {
      schedule.copy(ranks.only(owner), out(output[owner]));
    }
  }
  schedule.end_round();

  for (const int owner : ranks.everyone()) {
    if (is_remote(owner) && ranks.deputy_of(owner, host) == rank) {
      schedule.send(neighbours, out(output[owner]));
    }
  }
  for (const int owner : ranks.everyone()) {
    if (is_remote(owner) && ranks.deputy_of(owner, host) != rank) {
      schedule.copy(ranks.only(ranks.deputy_of(owner, host)), out(output[owner]));
    }
  }
}

}  // namespace xfer::impl
