#include "collectives/algorithms/experts.h"

#include "collectives/algorithms/team.h"

namespace xfer::impl {

void exchange_routes(Schedule& schedule, const Topology& ranks, const Routing& routing,
                     const RowLayout& layout) {
  const auto chunks_of = [&](const RouteList& list) {
    return divide_up(list.header.pairs, layout.pairs_in_chunk);
  };
  for (const int peer : ranks.others()) {
    schedule.add_routed(Step::kSendRoutes, ranks.only(peer),
                        chunks_of(routing.outgoing.list_for(peer)), 0);
  }
  uint64_t longest = 0;
  for (const int peer : ranks.others()) {
    const uint64_t chunks = chunks_of(routing.incoming.list_from(peer));
    schedule.add_routed(Step::kReceiveRoutes, ranks.only(peer), chunks, 0);
    longest = std::max(longest, chunks);
  }
  schedule.add_routed(Step::kUseRoutes, {}, longest, 0);
}

void dispatch(Schedule& schedule, const Topology& ranks, const Routing& routing,
              const RowLayout& layout, bool exchanges) {
  const int rank = ranks.rank();
  const int own_host = ranks.host_of(rank);
  const RelayTurns turns(ranks);
  schedule.pace(turns.count());
  uint32_t start = 0;
  if (exchanges) {
    exchange_routes(schedule, ranks, routing, layout);
    // The first tokens go with the last piece of the longest list that there can be.
    const uint64_t pairs = routing.shape.capacity * routing.shape.top_k;
    start = (divide_up(pairs, layout.pairs_in_chunk) - 1) * turns.count();
  }

  const std::span<const int> local_peers = Team::of_host(ranks).others(schedule);
  for (int distance = 1; distance <= ranks.hosts(); ++distance) {
    const int host = (own_host + distance) % ranks.hosts();
    const std::span<const int> readers =
        host == own_host ? local_peers : ranks.only(ranks.rail_peer_of(rank, host));
    if (readers.empty()) continue;
    schedule.add_routed(Step::kSendTokens, readers,
                        layout.chunks_for(routing.outgoing.stream_to(host).size()),
                        start + turns.of(rank, host));
  }

  const auto receive = [&](Step::Kind kind, int sender, int source, uint32_t round) {
    schedule.add_routed(kind, ranks.only(sender),
                        layout.chunks_for(routing.incoming.list_from(source).header.streamed),
                        start + round, source);
  };
  receive(Step::kPickTokens, rank, rank, 0);
  for (const int source : local_peers) receive(Step::kPickTokens, source, source, 0);
  for (const int source : ranks.everyone()) {
    if (ranks.host_of(source) == own_host) continue;
    const int relay = ranks.local_rail_peer_of(source);
    const uint32_t turn = turns.of(source, own_host);
    if (relay != rank) {
      receive(Step::kPickTokens, relay, source, turn + 1);
    } else {
      receive(local_peers.empty() ? Step::kPickTokens : Step::kRelayTokens, source, source, turn);
    }
  }
}

void combine(Schedule& schedule, const Topology& ranks, const Routing& routing,
             const RowLayout& layout) {
  for (const int peer : ranks.others()) {
    schedule.add_routed(Step::kSendRows, ranks.only(peer),
                        layout.chunks_for(routing.incoming.list_from(peer).header.windows), 0);
  }
  schedule.add_routed(Step::kSumRows, ranks.everyone(),
                      layout.chunks_for(routing.outgoing.windows()), 0);
}

}  // namespace xfer::impl
