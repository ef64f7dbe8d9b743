#include "collectives/experts/row_layout.h"

#include "collectives/algorithms/relay_host_groups.h"
#include "core/error.h"

namespace xfer::impl {
namespace {

constexpr int kMaxRelayed = RelayHostGroups::kMaxRelayed;

/// A message's share of the staging includes the padding of its slot.
constexpr size_t kSlotPadding = 2 * kFalseSharingDistance;

/// Windows of fewer pairs would leave most of each message's room unused, where there are many
/// ranks. Larger ones would cut a row of the usual size into bands.
constexpr uint32_t kUsualWindowPairs = 16;

size_t share_of(size_t messages, const StagingLayout& staging) {
  return std::min((staging.pipeline_step / messages) - kSlotPadding, staging.largest_payload);
}

size_t messages_per_pipeline_step(Operation operation, const RoutingShape& shape,
                                  const Topology& ranks) {
  if (operation != Operation::kDispatch) return ranks.size();
  return RelayTurns(ranks).max_streams() + (shape.capacity > 0 ? ranks.size() : 0);
}

}  // namespace

RelayTurns::RelayTurns(const Topology& ranks)
    : ranks_(ranks),
      per_host_(static_cast<int>(divide_up(ranks.largest_host(), ranks.smallest_host()))),
      relayed_(ranks.is_hierarchical() ? (ranks.hosts() - 1) * per_host_ : 0),
      count_(std::max<uint32_t>(1, divide_up(relayed_, kMaxRelayed))) {}

uint32_t RelayTurns::of(int source, int host) const {
  const int distance = (host - ranks_.host_of(source) + ranks_.hosts()) % ranks_.hosts();
  if (count_ == 1 || distance == 0) return 0;
  const size_t index =
      ((distance - 1) * per_host_) + (ranks_.local_rank_of(source) / ranks_.ranks_on(host).size());
  return index / kMaxRelayed;
}

size_t RelayTurns::max_streams() const {
  if (relayed_ == 0) return ranks_.hosts();
  return std::min(ranks_.hosts(), kMaxRelayed + 1) +
         std::min({relayed_, kMaxRelayed, ranks_.size()});
}

uint32_t RowLayout::window_pairs(int top_k, int ranks, const StagingLayout& staging) {
  const size_t fitting = share_of(ranks, staging) / kKiB;
  return std::max<uint32_t>(top_k, std::min<size_t>(fitting, kUsualWindowPairs));
}

RowLayout::RowLayout(const CollectiveDesc& desc, const RoutingShape& shape, const Topology& ranks,
                     const StagingLayout& staging) {
  const size_t share = share_of(messages_per_pipeline_step(desc.operation, shape, ranks), staging);
  const size_t usual = std::min(share, staging.chunk);
  pairs_in_chunk = (usual - sizeof(RouteList::Header)) / sizeof(RouteList::Pair);
  if (desc.operation == Operation::kRoute) return;

  wire = desc.compression.is_on() ? desc.compression.format : desc.reduction.input;
  hidden = desc.count;
  const uint64_t rows = desc.operation == Operation::kCombine ? shape.window_pairs : 1;
  band_width = hidden;
  if (rows * wire.bytes(hidden) > usual) {
    // Bands of plain rows begin at a vector, if there is room for one.
    const bool fits_vector = rows * wire.bytes(kSmallGroup) <= share;
    const uint64_t least = wire.is_quantized() ? wire.group : 1;
    uint64_t unit = std::max<uint64_t>(least, fits_vector ? kSmallGroup : 1);
    if (wire.has_spans) unit = kTensorSpan;
    const uint64_t widest = std::max<uint64_t>(1, usual / (rows * wire.bytes(unit))) * unit;
    band_width = std::min(hidden, round_up(divide_up(hidden, divide_up(hidden, widest)), unit));
    bands = divide_up(hidden, band_width);
  }
  const size_t unit_bytes = rows * wire.bytes(band_width);
  if (unit_bytes > share) {
    fail(XFER_INVALID_ARGUMENT,
         "with {} ranks and {} experts for each token, a message of {} needs {} bytes and has room "
         "for {}; raise {}",
         ranks.size(), shape.top_k, describe(wire), unit_bytes, share,
         share == staging.largest_payload ? "XFER_CHUNK_SIZE" : "XFER_STAGING_SIZE");
  }
  units_in_chunk = std::max<uint64_t>(1, usual / unit_bytes);
  message_bytes = units_in_chunk * unit_bytes;
}

}  // namespace xfer::impl
