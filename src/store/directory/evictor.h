#pragma once

#include <cstdint>
#include <optional>

#include "store/directory/catalog.h"

namespace xfer::impl::store {

/// Makes one free range of a given length in a segment, a step at a time.
///
/// It evicts the least recently used objects until enough bytes are free. If those bytes are
/// scattered, it then clears a range of that length, the *window*, by moving its objects into the
/// gaps elsewhere. An object that fits no gap is evicted. For a pinned one, others are.
class Evictor {
 public:
  Evictor(Catalog& catalog, SegmentRecord& holder, uint64_t length);

  SegmentRecord& holder() const { return *holder_; }
  bool is_done() const { return holder_->free.largest() >= length_; }
  /// Evicts or moves one object, or chooses a window. Returns false if no room can be made.
  bool step();

 private:
  using Range = RangeAllocator::Range;

  /// Moving takes the holder's time, and the put waits for it. Past these limits, only pinned
  /// objects are moved.
  static constexpr uint64_t kMaxMovedBytes = 32 * kMiB;
  static constexpr uint64_t kMaxMoves = 4096;

  Entry* oldest() const {
    return holder_->evictable.empty() ? nullptr : holder_->evictable.front();
  }
  std::optional<Range> choose_window();
  /// The bytes that a window disturbs beyond its own unpinned ones. Empty if it cannot be cleared,
  /// or would cost `limit` or more.
  std::optional<uint64_t> cost_of(Range window, uint64_t limit) const;
  bool clear(Range window);
  /// Evicts one object to make a gap of `length` outside the window, if that is possible.
  bool evict_outside(Range window, uint64_t length);

  Catalog* catalog_;
  SegmentRecord* holder_;
  uint64_t length_;
  bool compacts_;  ///< A window's objects can probably be moved within the limits.
  bool has_begun_ = false;
  std::optional<Range> window_;
  uint64_t cleared_ = 0;
  uint64_t moves_ = 0;
  uint64_t moved_bytes_ = 0;
};

}  // namespace xfer::impl::store
