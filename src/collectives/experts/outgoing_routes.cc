#include "collectives/experts/routing.h"

#include "core/error.h"

namespace xfer::impl {
namespace {

constexpr int kNowhere = ExpertPlacement::kNowhere;

}  // namespace

void OutgoingRoutes::assign(std::span<const int64_t> ids, const RoutingShape& shape,
                            const Topology& ranks) {
  find_ranks(ids, shape);
  cut_windows(shape, ranks.size());
  lists_.resize(ranks.size());
  streams_.resize(ranks.hosts() + 1);
  for (RouteList& list : lists_) list.pairs.clear();
  for (std::vector<uint32_t>& stream : streams_) stream.clear();
  const auto stream_for = [&](int rank) -> std::vector<uint32_t>& {
    return rank == ranks.rank() ? streams_.back() : streams_[ranks.host_of(rank)];
  };

  size_t pair = 0;
  for (uint32_t token = 0, window = 0; token < tokens(); ++token) {
    if (token == window_starts_[window + 1]) ++window;
    for (int slot = 0; slot < shape.top_k; ++slot, ++pair) {
      const int rank = ranks_of_pairs_[pair];
      if (rank == kNowhere) continue;
      std::vector<uint32_t>& stream = stream_for(rank);
      if (stream.empty() || stream.back() != token) stream.push_back(token);
      lists_[rank].pairs.push_back({token, static_cast<uint32_t>(stream.size() - 1), window,
                                    static_cast<uint16_t>(slot),
                                    shape.placement.local_index_of(ids[pair])});
    }
  }

  for (const int rank : ranks.everyone()) {
    auto& [header, pairs] = lists_[rank];
    if (shape.capacity > 0 && pairs.size() > shape.max_pairs_to(rank)) {
      fail(XFER_INVALID_ARGUMENT,
           "the ids name experts of rank {} {} times, and the capacity of {} tokens allows {}; "
           "give no token the same expert twice, or raise the capacity",
           rank, pairs.size(), shape.capacity, shape.max_pairs_to(rank));
    }
    header = {shape.placement.digest(),           shape.capacity,
              static_cast<uint32_t>(shape.top_k), static_cast<uint32_t>(stream_for(rank).size()),
              static_cast<uint32_t>(windows()),   static_cast<uint32_t>(pairs.size())};
  }
}

void OutgoingRoutes::find_ranks(std::span<const int64_t> ids, const RoutingShape& shape) {
  const int experts = shape.placement.experts();
  ranks_of_pairs_.resize(ids.size());
  missing_ = 0;
  for (size_t pair = 0; pair < ids.size(); ++pair) {
    const int64_t id = ids[pair];
    if (id < -1 || id >= experts) {
      fail(XFER_INVALID_ARGUMENT, "expert_ids[{}, {}] is {}; choose 0 to {}, or -1 for none",
           pair / shape.top_k, pair % shape.top_k, id, experts - 1);
    }
    ranks_of_pairs_[pair] = id < 0 ? kNowhere : shape.placement.rank_of(id);
    if (id >= 0 && ranks_of_pairs_[pair] == kNowhere) ++missing_;
  }
}

void OutgoingRoutes::cut_windows(const RoutingShape& shape, int ranks) {
  const auto tokens = static_cast<uint32_t>(ranks_of_pairs_.size() / shape.top_k);
  const auto ranks_of = [&](uint32_t first, uint32_t end) {
    return std::span(ranks_of_pairs_)
        .subspan(size_t{first} * shape.top_k, size_t{end - first} * shape.top_k);
  };
  // The pairs of each rank in the current window. The first entry is for those that go nowhere.
  std::vector<uint32_t> pairs(ranks + 1);
  const auto add = [&](uint32_t token) {
    bool fits = true;
    for (const int rank : ranks_of(token, token + 1))
      fits = (++pairs[rank + 1] <= shape.window_pairs || rank == kNowhere) && fits;
    return fits;
  };
  window_starts_.assign(1, 0);
  for (uint32_t token = 0; token < tokens; ++token) {
    if (add(token)) continue;
    for (const int rank : ranks_of(window_starts_.back(), token + 1)) pairs[rank + 1] = 0;
    window_starts_.push_back(token);
    add(token);
  }
  if (tokens > 0) window_starts_.push_back(tokens);
}

}  // namespace xfer::impl
