#include "collectives/tuning/staging_layout.h"

#include <algorithm>

#include "core/sizes.h"

namespace xfer::impl {
namespace {

constexpr size_t kAlignment = 256;

/// A group of the widest type.
constexpr size_t kSmallestChunk = kKiB;
/// A message may exceed its chunk by the rest of a group, and by padding.
constexpr size_t kMessageSlack = kSmallestChunk + kAlignment;
/// Large enough that one message's share of a pipeline step holds the smallest chunk and the slack.
constexpr size_t kLeastPerRank = 16 * kKiB;

}  // namespace

StagingLayout::StagingLayout(const Settings& settings, int ranks)
    : staging(std::max<size_t>(settings.staging_size, ranks * kLeastPerRank)),
      collectives(round_down(staging / 4 * 3, kAlignment)),
      small(std::min(collectives, kSmallestWindow)),
      // Two pipeline steps are in flight, and a ring wastes room where it wraps.
      pipeline_step(collectives / 4),
      chunk(settings.chunk_size),
      eager_per_peer(round_down(std::min(staging / 8 / ranks, 256 * kKiB), kAlignment)),
      bulk(round_down(staging / 8, kAlignment)),
      bulk_chunk(std::min(settings.chunk_size, bulk / 4)),
      largest_payload(std::max(chunk + kMessageSlack, kLargestEager)) {
  static_assert(kLeastPerRank / 4 * 3 / 4 >= kSmallestChunk + kMessageSlack);
}

size_t StagingLayout::message(size_t chunks) const {
  const size_t share = pipeline_step / chunks;
  return share < kSmallestChunk + kMessageSlack ? 0 : std::min(chunk, share - kMessageSlack);
}

}  // namespace xfer::impl
