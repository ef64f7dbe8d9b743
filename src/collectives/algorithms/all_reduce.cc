#include "collectives/algorithms/all_reduce.h"

#include <bit>

namespace xfer::impl {
namespace {

/// Each of the first `owners` members holds a share of `whole`, and sends it to all the others.
void all_gather_shares(Schedule& schedule, const Team& team, int owners, Slice whole) {
  if (team.index() < owners) {
    schedule.send(team.others(schedule), schedule.share_of(whole, team.index(), owners));
  }
  for (int i = 1; i < team.size(); ++i) {
    const int owner = team.wrap(team.index() + i);
    if (owner < owners) schedule.copy(team.at(owner), schedule.share_of(whole, owner, owners));
  }
  schedule.end_round();
}

/// Sends each of the first `owners` members its share; the caller reduces this rank's own. This is
/// safe in place, because an owner reads its operand before it sends the result that overwrites it.
void scatter_shares(Schedule& schedule, const Team& team, int owners, Slice whole) {
  for (int i = 1; i < team.size(); ++i) {
    const int owner = team.wrap(team.index() + i);
    if (owner < owners) schedule.send(team.at(owner), schedule.share_of(whole, owner, owners));
  }
}

void one_shot(Schedule& schedule, const Team& team, Slice from, Slice to) {
  schedule.send(team.others(schedule), from).overwritten_early = true;
  schedule.reduce(team.members(), from, to);
  schedule.end_round();
}

void two_shot(Schedule& schedule, const Team& team, Slice from, Slice to) {
  scatter_shares(schedule, team, team.size(), from);
  schedule.reduce(team.members(), schedule.share_of(from, team.index(), team.size()),
                  schedule.share_of(to, team.index(), team.size()));
  schedule.end_round();
  all_gather_shares(schedule, team, team.size(), to);
}

/// Reduces `from` with the other ranks' operands, and ends the round. Returns the result's slice:
/// `to` if given, otherwise scratch.
Slice reduce_round(Schedule& schedule, std::span<const int> ranks, Slice from,
                   const Slice* to = nullptr) {
  const Slice result = to != nullptr ? *to : schedule.scratch(Area::kPartial, from);
  schedule.reduce(ranks, from, result);
  schedule.end_round();
  return result;
}

/// Runs among the first `core` members, where `core` is a power of two.
void recursive_doubling(Schedule& schedule, const Team& team, int core, Slice from, Slice to) {
  for (int distance = 1; distance < core; distance *= 2) {
    const int partner = team.index() ^ distance;
    schedule.send(team.at(partner), from).overwritten_early = true;
    from = reduce_round(schedule, team.pair_with(schedule, partner), from,
                        2 * distance == core ? &to : nullptr);
  }
}

/// Also runs among the first `core` members. The largest halves go between the nearest members,
/// which may share a switch. Operands are combined in the same order as in recursive_doubling(), so
/// the results are bit-identical.
void recursive_halving(Schedule& schedule, const Team& team, int core, Slice from, Slice to,
                       int distance = 1) {
  const int partner = team.index() ^ distance;
  const int own = team.index() < partner ? 0 : 1;
  const Slice half = schedule.share_of(to, own, 2);
  const bool is_last = 2 * distance == core;
  schedule.send(team.at(partner), schedule.share_of(from, 1 - own, 2));
  from = reduce_round(schedule, team.pair_with(schedule, partner), schedule.share_of(from, own, 2),
                      is_last ? &half : nullptr);
  if (!is_last) recursive_halving(schedule, team, core, from, half, 2 * distance);
  schedule.send(team.at(partner), half);
  schedule.copy(team.at(partner), schedule.share_of(to, 1 - own, 2));
  schedule.end_round();
}

/// Runs tree or halving. Each member beyond the largest power of two sends its operand to a
/// partner, and waits for the result.
void pairwise_all_reduce(Schedule& schedule, Algorithm algorithm, const Team& team, Slice from,
                         Slice to) {
  const int index = team.index();
  const int core = power_of_two_in(team.size());
  const int partner = index ^ core;
  if (index >= core) {
    schedule.send(team.at(partner), from);
    schedule.end_round(all_reduce_rounds(algorithm, team.size()) - 1);
    schedule.copy(team.at(partner), to);
    schedule.end_round();
    return;
  }
  if (core < team.size()) {
    from = reduce_round(
        schedule, partner < team.size() ? team.pair_with(schedule, partner) : team.at(index), from);
  }
  if (algorithm == Algorithm::kTree) {
    recursive_doubling(schedule, team, core, from, to);
  } else {
    recursive_halving(schedule, team, core, from, to);
  }
  if (partner < team.size()) schedule.send(team.at(partner), to);
  if (core < team.size()) schedule.end_round();
}

}  // namespace

int power_of_two_in(int members) {
  return static_cast<int>(std::bit_floor(static_cast<unsigned>(members)));
}

void all_reduce(Schedule& schedule, Algorithm algorithm, const Team& team, Slice from, Slice to) {
  if (algorithm > Algorithm::kTwoShot) {
    pairwise_all_reduce(schedule, algorithm, team, from, to);
  } else {
    (algorithm == Algorithm::kTwoShot ? two_shot : one_shot)(schedule, team, from, to);
  }
}

uint32_t all_reduce_rounds(Algorithm algorithm, int members) {
  if (algorithm <= Algorithm::kTwoShot) return algorithm == Algorithm::kTwoShot ? 2 : 1;
  const int core = power_of_two_in(members);
  const int pairings = std::countr_zero(static_cast<unsigned>(core));
  return ((algorithm == Algorithm::kTree ? 1 : 2) * pairings) + (core < members ? 2 : 0);
}

void all_reduce_by_host(Schedule& schedule, Algorithm algorithm, const Topology& ranks, int rails,
                        uint64_t count) {
  within_hosts(schedule, ranks, rails, count, all_reduce_rounds(algorithm, ranks.hosts()),
               [&schedule, algorithm](const Team& rail, Slice from, Slice to) {
                 all_reduce(schedule, algorithm, rail, from, to);
               });
}

void within_hosts(Schedule& schedule, const Topology& ranks, int rails, uint64_t count,
                  uint32_t rounds,
                  const std::function<void(const Team&, Slice from, Slice to)>& across) {
  const Team host = Team::of_host(ranks);
  scatter_shares(schedule, host, rails, in({0, count}));
  if (host.index() < rails) {
    const Slice operand = schedule.share_of(in({0, count}), host.index(), rails);
    const Slice partial = schedule.scratch(Area::kPartial, operand);
    schedule.reduce(host.members(), operand, partial);
    schedule.end_round();
    const Team rail(Team::rail_peers_of(schedule, ranks, ranks.rank()), ranks.rank());
    across(rail, partial, schedule.share_of(out({0, count}), host.index(), rails));
  } else {
    schedule.end_round(1 + rounds);
  }
  all_gather_shares(schedule, host, rails, out({0, count}));
}

void ordered_all_reduce_by_host(Schedule& schedule, const Topology& ranks, int rails,
                                uint64_t count) {
  const Team host = Team::of_host(ranks);
  const auto piece = [&](Slice whole, int owner) {
    return schedule.share_of(schedule.share_of(whole, ranks.local_rank_of(owner), rails),
                             ranks.host_of(owner), ranks.hosts());
  };
  for (const int owner : ranks.others()) {
    if (ranks.local_rank_of(owner) < rails)
      schedule.send(ranks.only(owner), piece(in({0, count}), owner));
  }
  if (host.index() < rails) {
    schedule.reduce(ranks.everyone(), piece(in({0, count}), ranks.rank()),
                    piece(out({0, count}), ranks.rank()));
    schedule.end_round();
    const Team rail(Team::rail_peers_of(schedule, ranks, ranks.rank()), ranks.rank());
    all_gather_shares(schedule, rail, rail.size(),
                      schedule.share_of(out({0, count}), host.index(), rails));
  } else {
    schedule.end_round(2);
  }
  all_gather_shares(schedule, host, rails, out({0, count}));
}

void chained_all_reduce(Schedule& schedule, const Topology& ranks, int rails, uint64_t count) {
  const Team host = Team::of_host(ranks);
  const Team rail(Team::rail_peers_of(schedule, ranks, ranks.rank()), ranks.rank());
  const int position = rail.index();
  const int last = rail.size() - 1;
  const bool is_rail = host.index() < rails;
  const Slice operand = schedule.share_of(in({0, count}), host.index(), rails);
  const Slice result = schedule.share_of(out({0, count}), host.index(), rails);

  schedule.end_round(position);
  scatter_shares(schedule, host, rails, in({0, count}));
  Slice partial = result;
  if (is_rail) {
    std::vector<int>& sources = schedule.new_list();
    if (position > 0) sources.push_back(rail.at(position - 1)[0]);
    sources.insert(sources.end(), host.members().begin(), host.members().end());
    if (position < last) partial = schedule.scratch(Area::kPartial, operand);
    schedule.reduce(sources, operand, partial).continues = position > 0;
  }
  schedule.end_round();

  if (position < last) {
    if (is_rail) schedule.send(rail.at(position + 1), partial);
    schedule.end_round(last);
    if (is_rail) schedule.copy(rail.at(position - 1), result);
    schedule.end_round();
  }
  if (is_rail && position != last - 1) schedule.send(rail.at(position + 1), result);
  all_gather_shares(schedule, host, rails, out({0, count}));
}

void dissemination_barrier(Schedule& schedule, const Topology& ranks) {
  for (int distance = 1; distance < ranks.size(); distance *= 2) {
    schedule.send(ranks.only(ranks.after(distance)), {});
    schedule.copy(ranks.only(ranks.after(-distance)), {});
    schedule.end_round();
  }
}

}  // namespace xfer::impl
