#include "store/directory/evictor.h"

#include <algorithm>

namespace xfer::impl::store {
namespace {

/// How many places of each kind are considered for a window.
constexpr size_t kCandidates = 4;

uint64_t length_of(const Entry& entry) { return footprint(entry.second.bytes); }

}  // namespace

Evictor::Evictor(Catalog& catalog, SegmentRecord& holder, uint64_t length)
    : catalog_(&catalog),
      holder_(&holder),
      length_(length),
      compacts_(length <= kMaxMovedBytes &&
                length / kMaxMoves * holder.copies.size() <= holder.used) {}

bool Evictor::step() {
  if (window_) return clear(*window_);
  // Nothing is evicted in vain if the pinned objects leave no window.
  const bool is_first = !std::exchange(has_begun_, true);
  if (is_first && holder_->unfixed.largest() < length_ && !choose_window()) return false;
  // Without moves, the gaps that many small objects leave would be of no use to this put.
  if (Entry* const victim = oldest(); victim != nullptr &&
                                      holder_->capacity - holder_->used < length_ &&
                                      (compacts_ || 4 * length_of(*victim) >= length_)) {
    catalog_->evict(*victim);
    return true;
  }
  window_ = choose_window();
  return window_.has_value();
}

std::optional<Evictor::Range> Evictor::choose_window() {
  std::optional<Range> best;
  // Costs count in steps of this, and the earlier of two equal candidates wins.
  const uint64_t unit = (length_ / 4) + 1;
  uint64_t limit = UINT64_MAX;
  // Tries the windows that start and end with `anchor`.
  const auto consider = [&](Range anchor) {
    for (const uint64_t start : {std::min(anchor.start, holder_->capacity - length_),
                                 std::max(anchor.end(), length_) - length_}) {
      const std::optional<uint64_t> cost = cost_of({start, length_}, limit);
      if (!cost) continue;
      best = {start, length_};
      limit = round_down(*cost, unit);
    }
  };

  for (const Range gap : holder_->free.largest_ranges(kCandidates)) {
    if (compacts_ || 2 * gap.length >= length_) consider(gap);
  }
  std::list<Entry*>& lru = holder_->evictable;
  auto next = lru.begin();
  for (size_t left = std::min(kCandidates, lru.size()); left > 0 && limit > 0; --left) {
    const auto use = next++;
    consider({(*use)->second.copy_on(*holder_)->offset, length_of(**use)});
    // Its eviction cannot help. At the front, every large put would have to skip it again.
    if (!best) lru.splice(lru.end(), lru, use);
  }
  for (const Range gap : holder_->unfixed.largest_ranges(kCandidates)) consider(gap);
  return best;
}

std::optional<uint64_t> Evictor::cost_of(Range window, uint64_t limit) const {
  if (limit == 0) return std::nullopt;
  uint64_t cost = 0;
  if (Entry* const first = holder_->last_in({window.start, 1})) {
    cost += window.start - first->second.copy_on(*holder_)->offset;
  }
  if (Entry* const last = holder_->last_in({window.end() - 1, 1})) {
    cost += last->second.copy_on(*holder_)->offset + length_of(*last) - window.end();
  }
  const auto& fixed = holder_->fixed;
  uint64_t largest_pin = 0;
  for (auto next = fixed.lower_bound(window.end()); next != fixed.begin() && cost < limit;) {
    const auto& [offset, range] = *--next;
    if (offset + range.length <= window.start) break;
    if (!range.is_movable) return std::nullopt;
    cost += range.length;
    largest_pin = std::max(largest_pin, range.length);
  }
  const bool can_move = largest_pin == 0 || holder_->unfixed.find_outside(window, largest_pin);
  return cost < limit && can_move ? std::optional(cost) : std::nullopt;
}

bool Evictor::clear(Range window) {
  if (++cleared_ % Catalog::kEvictionsAhead == 0) catalog_->prefetch_below(*holder_, window.end());
  Entry* const entry = holder_->last_in(window);
  // Something large may have been pinned there since the last step.
  if (entry == nullptr ||
      (entry->second.is_pinned && entry->second.bytes > SegmentRecord::kMaxMovedPin)) {
    window_.reset();
    return true;
  }
  const uint64_t length = length_of(*entry);
  const bool is_pinned = entry->second.is_pinned;
  if (is_pinned || (compacts_ && moves_ < kMaxMoves && moved_bytes_ + length <= kMaxMovedBytes)) {
    if (const std::optional<uint64_t> gap = holder_->free.find_outside(window, length)) {
      ++moves_;
      moved_bytes_ += length;
      catalog_->move(*holder_, *entry, *gap);
      return true;
    }
  }
  if (!is_pinned) {
    catalog_->evict(*entry);
    return true;
  }
  if (evict_outside(window, length)) return true;
  const std::optional<uint64_t> unfixed = holder_->unfixed.find_outside({}, length_);
  if (unfixed) window_ = {*unfixed, length_};
  return unfixed.has_value();
}

bool Evictor::evict_outside(Range window, uint64_t length) {
  const std::optional<uint64_t> gap = holder_->unfixed.find_outside(window, length);
  if (!gap) return false;
  Entry* const victim = oldest();
  catalog_->evict(length_of(*victim) >= length ? *victim : *holder_->last_in({*gap, length}));
  return true;
}

}  // namespace xfer::impl::store
