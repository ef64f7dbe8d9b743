#include "memory/range_allocator.h"

#include <iterator>

namespace xfer::impl {

std::optional<uint64_t> RangeAllocator::allocate(uint64_t length) {
  const auto best = by_length_.lower_bound({length, 0});
  if (best == by_length_.end()) return std::nullopt;
  const auto [available, start] = *best;
  remove(start, available);
  if (available > length) add(start + length, available - length);
  return start;
}

bool RangeAllocator::claim(uint64_t start, uint64_t length) {
  const auto next = length_by_start_.upper_bound(start);
  if (next == length_by_start_.begin()) return false;
  const auto [first, available] = *std::prev(next);
  if (length > available || start - first > available - length) return false;
  remove(first, available);
  if (start > first) add(first, start - first);
  if (const uint64_t rest = first + available - start - length; rest > 0) add(start + length, rest);
  return true;
}

std::vector<RangeAllocator::Range> RangeAllocator::largest_ranges(size_t count) const {
  std::vector<Range> ranges;
  for (auto next = by_length_.rbegin(); next != by_length_.rend() && ranges.size() < count;
       ++next) {
    ranges.push_back({next->second, next->first});
  }
  return ranges;
}

std::optional<uint64_t> RangeAllocator::find_outside(Range excluded, uint64_t length) const {
  for (auto next = by_length_.lower_bound({length, 0}); next != by_length_.end(); ++next) {
    const auto [available, start] = *next;
    if (start + length <= excluded.start || start >= excluded.end()) return start;
    if (excluded.end() + length <= start + available) return start + available - length;
  }
  return std::nullopt;
}

void RangeAllocator::free(uint64_t start, uint64_t length) {
  if (const auto after = length_by_start_.find(start + length); after != length_by_start_.end()) {
    length += after->second;
    remove(after->first, after->second);
  }
  if (const auto next = length_by_start_.lower_bound(start); next != length_by_start_.begin()) {
    const auto [before, before_length] = *std::prev(next);
    if (before + before_length == start) {
      remove(before, before_length);
      start = before;
      length += before_length;
    }
  }
  add(start, length);
}

void RangeAllocator::add(uint64_t start, uint64_t length) {
  length_by_start_.emplace(start, length);
  by_length_.emplace(length, start);
}

void RangeAllocator::remove(uint64_t start, uint64_t length) {
  length_by_start_.erase(start);
  by_length_.erase({length, start});
}

}  // namespace xfer::impl
