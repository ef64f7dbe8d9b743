#include "collectives/experts/routing.h"

#include <cstring>
#include <numeric>

#include "core/error.h"

namespace xfer::impl {
namespace {

[[noreturn]] void fail_malformed(int peer) {
  throw Error(XFER_PEER_FAILED, fmt::format("rank {} sent routes that are malformed", peer),
              {peer});
}

}  // namespace

void IncomingRoutes::reset(const RouteList& own, int own_rank, int ranks) {
  own_rank_ = own_rank;
  incomplete_ = ranks - 1;
  lists_.resize(ranks);
  for (auto& [header, pairs] : lists_) {
    header = {};
    pairs.clear();
  }
  lists_[own_rank] = own;
}

void IncomingRoutes::add(int peer, const RouteList::Header& header,
                         std::span<const std::byte> pairs, uint64_t pairs_in_piece,
                         const RoutingShape& shape) {
  const auto mismatch = [&](const std::string& text) {
    return Error(XFER_MISMATCH, text, {std::min(peer, own_rank_), std::max(peer, own_rank_)});
  };
  if (std::cmp_not_equal(header.top_k, shape.top_k)) {
    throw mismatch(fmt::format("rank {} gives each token {} experts; rank {} gives it {}", peer,
                               header.top_k, own_rank_, shape.top_k));
  }
  if (header.capacity != shape.capacity) {
    throw mismatch(fmt::format("rank {} routes with the capacity {}; rank {} with the capacity {}",
                               peer, header.capacity, own_rank_, shape.capacity));
  }
  if (header.placement != shape.placement.digest()) {
    throw mismatch(fmt::format("rank {} and rank {} have different placements of the experts", peer,
                               own_rank_));
  }
  RouteList& list = lists_[peer];
  const size_t held = list.pairs.size();
  // The schedule counts on the list being whole after the number of pieces that its header implies.
  const size_t added = std::min(pairs_in_piece, header.pairs - held);
  if ((held > 0 && header != list.header) || pairs.size() != added * sizeof(RouteList::Pair) ||
      (shape.capacity > 0 && header.pairs > shape.max_pairs_to(own_rank_))) {
    fail_malformed(peer);
  }
  list.header = header;
  list.pairs.resize(held + added);
  if (added > 0) std::memcpy(&list.pairs[held], pairs.data(), pairs.size());
  if (list.pairs.size() < header.pairs) return;
  require_well_formed(peer, shape);
  --incomplete_;
}

// Whatever a list says, no call may then reach outside its buffers.
void IncomingRoutes::require_well_formed(int peer, const RoutingShape& shape) const {
  const auto& [header, pairs] = lists_[peer];
  const auto experts = static_cast<uint32_t>(shape.placement.experts_on(own_rank_));
  for (size_t i = 0; i < pairs.size(); ++i) {
    const RouteList::Pair& pair = pairs[i];
    const RouteList::Pair& previous = pairs[i - (i > 0 ? 1 : 0)];
    if (pair.expert >= experts || pair.position >= header.streamed ||
        pair.window >= header.windows || pair.position < previous.position ||
        pair.window < previous.window ||
        (i >= shape.window_pairs && pairs[i - shape.window_pairs].window == pair.window)) {
      fail_malformed(peer);
    }
  }
}

void IncomingRoutes::number_rows(const RoutingShape& shape) {
  counts_.assign(shape.placement.experts_on(own_rank_), 0);
  row_count_ = 0;
  for (const RouteList& list : lists_) {
    for (const RouteList::Pair& pair : list.pairs) ++counts_[pair.expert];
    row_count_ += list.pairs.size();
  }
  if (row_count_ > RoutingShape::kMaxPairs) {
    fail(XFER_UNSUPPORTED, "the experts of rank {} get {} rows, and the limit is {}", own_rank_,
         row_count_, RoutingShape::kMaxPairs);
  }
  std::vector<int64_t> next(counts_.size());
  std::exclusive_scan(counts_.begin(), counts_.end(), next.begin(), int64_t{0});
  rows_.resize(lists_.size());
  for (size_t rank = 0; rank < lists_.size(); ++rank) {
    rows_[rank].clear();
    for (const RouteList::Pair& pair : lists_[rank].pairs)
      rows_[rank].push_back(static_cast<uint32_t>(next[pair.expert]++));
  }
}

}  // namespace xfer::impl
