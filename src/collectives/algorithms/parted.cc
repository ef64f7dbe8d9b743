#include "collectives/algorithms/parted.h"

#include <utility>

#include "collectives/algorithms/waves.h"

namespace xfer::impl {
namespace {

// This rank's deputies on the other hosts that it sends to in `wave`.
std::span<const int> deputies_in_wave(Schedule& schedule, const Topology& ranks, const Waves& waves,
                                      int wave) {
  std::vector<int>& deputies = schedule.new_list();
  for (int step = 1; step < ranks.hosts(); ++step) {
    const int host = (ranks.host_of(ranks.rank()) + step) % ranks.hosts();
    if (waves.to(host) == wave) deputies.push_back(ranks.deputy_of(ranks.rank(), host));
  }
  return deputies;
}

}  // namespace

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

void doubling_all_gather(Schedule& schedule, const Topology& ranks, uint64_t count) {
  // The parts of so many ranks, up to `last`, as one or two runs of the output.
  const auto for_each_run = [&](int last, int parts, auto use) {
    const int wrapped = std::max(0, parts - (last + 1));
    if (wrapped > 0) use(out({(ranks.size() - wrapped) * count, wrapped * count}));
    use(out({(last + 1 + wrapped - parts) * count, (parts - wrapped) * count}));
  };
  for (int held = 1; held < ranks.size(); held *= 2) {
    const int parts = std::min(held, ranks.size() - held);
    const std::span<const int> next = ranks.only(ranks.after(held));
    const int previous = ranks.after(-held);
    if (held == 1) {
      schedule.send(next, in({0, count}));
      schedule.keep(in({0, count}), out({ranks.rank() * count, count}));
    } else {
      for_each_run(ranks.rank(), parts, [&](Slice run) { schedule.send(next, run); });
    }
    for_each_run(previous, parts, [&](Slice run) { schedule.copy(ranks.only(previous), run); });
    schedule.end_round();
  }
}

void send_parts_to_deputies(Schedule& schedule, const Topology& ranks, const Partition& input,
                            std::span<const int> owners) {
  for (const int owner : owners) {
    const int deputy = ranks.local_deputy_of(owner);
    if (deputy != ranks.rank()) schedule.send(ranks.only(deputy), in(input[owner]));
  }
}

HostSums::HostSums(Schedule& schedule, const Topology& ranks, const Partition& input,
                   std::span<const int> owners)
    : first_step_(schedule.steps().size()) {
  std::vector<int>& served = schedule.new_list();
  for (const int owner : owners) {
    if (ranks.local_deputy_of(owner) != ranks.rank()) continue;
    served.push_back(owner);
    schedule.reduce(ranks.own_host(), in(input[owner]),
                    schedule.scratch(Area::kPartial, in(input[owner])));
  }
  owners_ = served;
}

void reduce_scatter_by_host(Schedule& schedule, const Topology& ranks, const Partition& input) {
  const int rank = ranks.rank();
  const Waves waves(ranks);
  schedule.pace(waves.count());
  HostSums sums;
  Slice own;
  // A round takes one wave's operands to their deputies, and the sums of the last to their owners.
  for (int wave = 0; wave <= waves.count(); ++wave) {
    schedule.recycle_scratch(waves.most_relayed() + 1);
    const std::span<const int> owners = waves.ranks_ahead(schedule, wave);
    send_parts_to_deputies(schedule, ranks, input, owners);
    sums.for_each(schedule, [&](int owner, Slice sum) {
      if (owner == rank) own = sum;
      if (owner != rank) schedule.send(ranks.only(owner), sum);
    });
    sums = HostSums(schedule, ranks, input, owners);
    if (wave > 0) {
      std::vector<int>& deputies = schedule.new_list();
      for (int host = 0; host < ranks.hosts(); ++host) {
        if (host == ranks.host_of(rank) || waves.from(host) == wave - 1)
          deputies.push_back(ranks.deputy_of(rank, host));
      }
      const Slice sum =
          wave == waves.count() ? out({0, own.count}) : schedule.scratch(Area::kPartial, own);
      schedule.reduce(deputies, std::exchange(own, sum), sum);
    }
    schedule.end_round();
  }
}

void all_gather_by_host(Schedule& schedule, const Topology& ranks, const Partition& output) {
  const int rank = ranks.rank();
  const Waves waves(ranks);
  schedule.pace(waves.count());
  const std::span<const int> neighbours = Team::of_host(ranks).others(schedule);
  const Slice own = in({0, output[rank].count});
  // Whether a part comes straight from its owner.
  const auto is_direct = [&](int owner) {
    return ranks.host_of(owner) == ranks.host_of(rank) || ranks.local_deputy_of(owner) == rank;
  };
  std::span<const int> earlier;
  // A round takes one wave's parts to their deputies, and those of the last on to their neighbours.
  for (int wave = 0; wave <= waves.count(); ++wave) {
    const std::span<const int> deputies = deputies_in_wave(schedule, ranks, waves, wave);
    if (!deputies.empty()) schedule.send(deputies, own);
    if (wave == 0) schedule.send(neighbours, own);
    for (const int owner : earlier) {
      if (ranks.host_of(owner) != ranks.host_of(rank) && is_direct(owner))
        schedule.send(neighbours, out(output[owner]));
    }

    const std::span<const int> owners = waves.ranks_behind(schedule, wave);
    for (const int owner : owners) {
      if (owner == rank) {
        schedule.keep(own, out(output[rank]));
      } else if (is_direct(owner)) {
        schedule.copy(ranks.only(owner), out(output[owner]));
      }
    }
    for (const int owner : std::exchange(earlier, owners)) {
      if (!is_direct(owner))
        schedule.copy(ranks.only(ranks.local_deputy_of(owner)), out(output[owner]));
    }
    schedule.end_round();
  }
}

}  // namespace xfer::impl
