#include "collectives/algorithms/compressed.h"

#include "collectives/algorithms/scatter_gather.h"

namespace xfer::impl {
namespace {

constexpr int kTreeWidth = 4;

/// The final reduction, if its result is not quantized again. `sharers` ranks compute it.
void reduce_to_output(Schedule& schedule, const CollectiveDesc& desc, const Team& team,
                      Slice packed, Slice to, int sharers) {
  if (!desc.feeds_back || desc.reduction.output == XFER_FP32) {
    schedule.reduce(team.members(), packed, to);
    return;
  }
  const Slice exact = schedule.scratch(Area::kExact, packed);
  schedule.reduce(team.members(), packed, exact);
  schedule.feed_back(exact, sharers);
  schedule.decode(team.at(team.index()), exact, to);
}

}  // namespace

void compressed_all_reduce(Schedule& schedule, const CollectiveDesc& desc, Algorithm algorithm,
                           const Team& team, Slice from, Slice to) {
  const int index = team.index();
  const int size = team.size();
  if (algorithm == Algorithm::kOneShot) {
    const Slice packed = schedule.encode(from);
    schedule.send(team.others(schedule), packed);
    reduce_to_output(schedule, desc, team, packed, to, size);
    schedule.end_round();
    return;
  }
  for (int i = 1; i < size; ++i) {
    schedule.send(team.at(index + i),
                  schedule.encode(schedule.share_of(from, team.wrap(index + i), size)));
  }
  const Slice own = schedule.encode(schedule.share_of(from, index, size));
  const Slice exact = schedule.scratch(Area::kExact, own);
  schedule.reduce(team.members(), own, exact);
  schedule.end_round();

  const Slice result = schedule.encode(exact);
  schedule.send(team.others(schedule), result);
  schedule.decode(team.at(index), result, schedule.share_of(to, index, size));
  for (int i = 1; i < size; ++i) {
    schedule.decode(team.at(index + i), schedule.share_of(to, team.wrap(index + i), size));
  }
  schedule.end_round();
}

void compressed_reduce_scatter(Schedule& schedule, const Call& call, const Topology& ranks,
                               bool by_host) {
  const int rank = ranks.rank();
  Slice own;
  const auto contribute = [&](int owner, Slice operand) {
    const Slice packed = schedule.encode(operand);
    if (owner == rank) own = packed;
    if (owner != rank) schedule.send(ranks.only(owner), packed);
  };
  if (by_host) {
    send_parts_to_rail_peers(schedule, ranks, call.input_parts, ranks.everyone());
    const HostSums sums(schedule, ranks, call.input_parts, ranks.everyone());
    schedule.end_round();
    sums.for_each(schedule, contribute);
  } else {
    for (int i = 1; i <= ranks.size(); ++i)
      contribute(ranks.after(i), in(call.input_parts[ranks.after(i)]));
  }
  const Team team(by_host ? Team::rail_peers_of(schedule, ranks, rank) : ranks.everyone(), rank);
  reduce_to_output(schedule, call.desc, team, own, out({0, own.count}), 1);
}

void compressed_all_gather(Schedule& schedule, const Call& call, const Topology& ranks,
                           bool by_host) {
  const int rank = ranks.rank();
  const int host = ranks.host_of(rank);
  const Partition& output = call.output_parts;
  // The rank that relays an owner's part to this host, or the owner itself if there is no relay.
  const auto relay_of = [&](int owner) {
    return by_host && ranks.host_of(owner) != host ? ranks.rail_peer_of(owner, host) : owner;
  };
  const std::span<const int> local_peers =
      by_host ? Team::of_host(ranks).others(schedule) : ranks.others();

  const Slice own = schedule.encode(in({0, output[rank].count}));
  if (by_host)
    schedule.send(Team(Team::rail_peers_of(schedule, ranks, rank), rank).others(schedule), own);
  schedule.send(local_peers, own);
  schedule.decode(ranks.only(rank), own, out(output[rank]));
  size_t next = schedule.steps().size();
  for (const int owner : ranks.everyone()) {
    if (owner != rank && relay_of(owner) == rank) {
      schedule.copy(ranks.only(owner), schedule.scratch(Area::kPacked, out(output[owner])));
    }
  }
  const size_t end = schedule.steps().size();
  for (const int owner : ranks.others()) {
    if (relay_of(owner) == owner) schedule.decode(ranks.only(owner), out(output[owner]));
  }
  schedule.end_round();

  for (size_t i = next; i < end; ++i) schedule.send(local_peers, schedule.steps()[i].to);
  for (const int owner : ranks.everyone()) {
    const int relay = relay_of(owner);
    if (relay == owner) continue;
    if (relay == rank)
      schedule.decode(ranks.only(rank), schedule.steps()[next++].to, out(output[owner]));
    if (relay != rank) schedule.decode(ranks.only(relay), out(output[owner]));
  }
}

void compressed_all_to_all(Schedule& schedule, const Call& call, const Topology& ranks) {
  const int rank = ranks.rank();
  for (const int peer : ranks.others()) {
    schedule.send(ranks.only(peer), schedule.encode(in(call.input_parts[peer])));
  }
  schedule.decode(ranks.only(rank), schedule.encode(in(call.input_parts[rank])),
                  out(call.output_parts[rank]));
  for (const int peer : ranks.others())
    schedule.decode(ranks.only(peer), out(call.output_parts[peer]));
}

void compressed_broadcast(Schedule& schedule, const CollectiveDesc& desc, Algorithm algorithm,
                          const Topology& ranks) {
  const int rank = ranks.rank();
  const int hosts = ranks.hosts();
  const int width = algorithm == Algorithm::kChain ? 1 : kTreeWidth;
  // Hosts are counted from the root's.
  const int first = ranks.host_of(desc.root);
  const auto rail_peer = [&](int index) {
    return ranks.rail_peer_of(desc.root, (first + index) % hosts);
  };
  const int index = (ranks.host_of(rank) + hosts - first) % hosts;
  uint32_t depth = 0;
  for (int ancestor = index; ancestor > 0; ancestor = (ancestor - 1) / width) ++depth;

  const Slice whole = out({0, desc.count});
  if (rail_peer(index) != rank) {
    schedule.end_round(depth);
    schedule.decode(ranks.only(rail_peer(index)), whole);
    return;
  }
  const Slice packed =
      index == 0 ? schedule.encode(in({0, desc.count})) : schedule.scratch(Area::kPacked, whole);
  if (index > 0) {
    schedule.end_round(depth - 1);
    schedule.copy(ranks.only(rail_peer((index - 1) / width)), packed);
    schedule.end_round();
  }
  std::vector<int>& readers = schedule.new_list();
  for (int child = (index * width) + 1; child <= (index + 1) * width && child < hosts; ++child) {
    readers.push_back(rail_peer(child));
  }
  std::ranges::remove_copy(ranks.own_host(), std::back_inserter(readers), rank);
  schedule.send(readers, packed);
  schedule.decode(ranks.only(rank), packed, whole);
}

}  // namespace xfer::impl
