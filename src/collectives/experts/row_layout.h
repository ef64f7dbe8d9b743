#pragma once

#include <algorithm>
#include <cstdint>

#include "collectives/call.h"
#include "collectives/experts/routing.h"
#include "collectives/tuning/staging_layout.h"

namespace xfer::impl {

/// A relay passes the streams of other hosts' ranks on to its own host. Two pipeline steps of those
/// must fit in a channel, so it takes them in turns.
class RelayTurns {
 public:
  explicit RelayTurns(const Topology& ranks);

  uint32_t count() const { return count_; }
  /// The turn in which `source` sends to `host`.
  uint32_t of(int source, int host) const;
  /// The most streams that one rank sends or passes on in a turn.
  size_t max_streams() const;

 private:
  const Topology& ranks_;
  int per_host_;
  int relayed_;
  uint32_t count_;
};

/// How a routed call's rows are cut into chunks. The same on all ranks.
///
/// A chunk is a run of a stream's tokens, or of a rank's windows. If even one of those is too long
/// for a message, the rows are cut into bands of columns, and consecutive chunks take one each.
struct RowLayout {
  struct Chunk {
    uint64_t first = 0;  ///< Tokens of a stream, or windows.
    uint64_t end = 0;
    uint64_t column = 0;
    uint64_t width = 0;
    size_t stride = 0;  ///< The bytes of a row in a message.
  };

  RowLayout() = default;
  /// Throws if the staging is too small for the call.
  RowLayout(const CollectiveDesc& desc, const RoutingShape& shape, const Topology& ranks,
            const StagingLayout& staging);

  /// The value of RoutingShape::window_pairs.
  static uint32_t window_pairs(int top_k, int ranks, const StagingLayout& staging);

  uint64_t chunks_for(uint64_t units) const { return divide_up(units, units_in_chunk) * bands; }
  Chunk chunk(uint64_t index) const {
    const uint64_t column = index % bands * band_width;
    const uint64_t width = std::min(band_width, hidden - column);
    const uint64_t first = index / bands * units_in_chunk;
    return {first, first + units_in_chunk, column, width, wire.bytes(width)};
  }

  Encoding wire;
  uint64_t hidden = 0;
  uint64_t band_width = 0;
  uint64_t bands = 1;
  uint64_t units_in_chunk = 1;
  size_t message_bytes = 0;     ///< The most that a message of rows holds.
  uint64_t pairs_in_chunk = 1;  ///< Of a route list.
};

}  // namespace xfer::impl
