#include "collectives/algorithms/rooted.h"

#include <bit>

namespace xfer::impl {
namespace {

void two_shot_reduce(Schedule& schedule, const Team& team, int root, Slice from, Slice to) {
  const auto share = [&](Slice whole, int index) {
    return schedule.share_of(whole, team.wrap(index), team.size());
  };
  const int index = team.index();
  for (int i = 1; i < team.size(); ++i) schedule.send(team.at(index + i), share(from, index + i));
  const Slice result =
      index == root ? share(to, index) : schedule.scratch(Area::kResult, share(from, index));
  schedule.reduce(team.members(), share(from, index), result);
  schedule.end_round();
  if (index != root) schedule.send(team.at(root), result);
  for (int i = 1; index == root && i < team.size(); ++i) {
    schedule.copy(team.at(root + i), share(to, root + i));
  }
}

/// Starts at the longest distance, so that only the first round has members without a partner.
void tree_reduce(Schedule& schedule, const Team& team, int root, Slice from, Slice to) {
  const int index = team.index();
  const int relative = team.wrap(index - root);
  for (int distance = (1 << tree_depth(team.size())) / 2; distance > 0; distance /= 2) {
    if (relative >= distance) {
      schedule.send(team.at(index - distance), from);
      return;
    }
    const Slice result = distance == 1 ? to : schedule.scratch(Area::kPartial, from);
    const bool has_partner = relative + distance < team.size();
    schedule.reduce(has_partner ? team.pair_with(schedule, index + distance) : team.at(index), from,
                    result);
    schedule.end_round();
    from = result;
  }
}

uint32_t broadcast_rounds(Algorithm algorithm, int members) {
  if (algorithm == Algorithm::kTree) return binary_tree_depth(members);
  return algorithm == Algorithm::kChain ? members - 1 : 1;
}

/// Moves the root's `from` to the other members' outputs.
void broadcast_slice(Schedule& schedule, Algorithm algorithm, const Team& team, int root,
                     Slice from) {
  const int index = team.index();
  const int relative = team.wrap(index - root);
  const Slice to = out({from.first, from.count});
  if (algorithm == Algorithm::kOneShot) {
    if (relative == 0) schedule.send(team.others(schedule), from);
    if (relative > 0) schedule.copy(team.at(root), to);
    schedule.end_round();
    return;
  }
  // A chain is a tree with one child per member. Members are numbered level by level.
  const int width = algorithm == Algorithm::kTree ? 2 : 1;
  const uint32_t depth = broadcast_rounds(algorithm, relative + 1);
  if (relative > 0) {
    schedule.end_round(depth - 1);
    schedule.copy(team.at(root + ((relative - 1) / width)), to);
    schedule.end_round();
  }
  std::vector<int>& children = schedule.new_list();
  for (int i = 1; i <= width && (relative * width) + i < team.size(); ++i) {
    children.push_back(team.at(root + (relative * width) + i)[0]);
  }
  if (!children.empty()) schedule.send(children, relative == 0 ? from : to);
  schedule.end_round(broadcast_rounds(algorithm, team.size()) - depth);
}

}  // namespace

int tree_depth(int members) {
  return static_cast<int>(std::bit_width(static_cast<unsigned>(members - 1)));
}

int binary_tree_depth(int members) { return tree_depth(members + 1) - 1; }

void reduce(Schedule& schedule, Algorithm algorithm, const Team& team, int root, Slice from,
            Slice to) {
  if (algorithm == Algorithm::kTree) {
    tree_reduce(schedule, team, root, from, to);
  } else if (algorithm == Algorithm::kTwoShot) {
    two_shot_reduce(schedule, team, root, from, to);
  } else if (team.index() == root) {
    schedule.reduce(team.members(), from, to);
  } else {
    schedule.send(team.at(root), from);
  }
}

void reduce_by_host(Schedule& schedule, Algorithm algorithm, const Topology& ranks, int root,
                    uint64_t count) {
  const int rail_peer = ranks.local_rail_peer_of(root);
  if (ranks.rank() != rail_peer) {
    schedule.send(ranks.only(rail_peer), in({0, count}));
    return;
  }
  const Slice partial = schedule.scratch(Area::kPartial, in({0, count}));
  schedule.reduce(ranks.own_host(), in({0, count}), partial);
  schedule.end_round();
  const Team rail_peers(Team::rail_peers_of(schedule, ranks, root), rail_peer);
  reduce(schedule, algorithm, rail_peers, ranks.host_of(root), partial, out({0, count}));
}

void broadcast(Schedule& schedule, Algorithm algorithm, const Team& team, int root,
               uint64_t count) {
  broadcast_slice(schedule, algorithm, team, root, in({0, count}));
  if (team.index() == root) schedule.local_copy(in({0, count}), out({0, count}));
}

void broadcast_by_host(Schedule& schedule, Algorithm algorithm, const Topology& ranks, int root,
                       uint64_t count) {
  const int rail_peer = ranks.local_rail_peer_of(root);
  if (ranks.rank() == rail_peer) {
    const Team rail_peers(Team::rail_peers_of(schedule, ranks, root), rail_peer);
    broadcast_slice(schedule, algorithm, rail_peers, ranks.host_of(root), in({0, count}));
  } else {
    schedule.end_round(broadcast_rounds(algorithm, ranks.hosts()));
  }
  broadcast_slice(schedule, Algorithm::kOneShot, Team::of_host(ranks),
                  ranks.local_rank_of(rail_peer),
                  rail_peer == root ? in({0, count}) : out({0, count}));
  if (ranks.rank() == root) schedule.local_copy(in({0, count}), out({0, count}));
}

}  // namespace xfer::impl
