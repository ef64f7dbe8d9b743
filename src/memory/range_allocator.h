#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

namespace xfer::impl {

/// A best-fit allocator of ranges within [0, size). It merges adjacent free ranges.
class RangeAllocator {
 public:
  struct Range {
    uint64_t end() const { return start + length; }

    uint64_t start = 0;
    uint64_t length = 0;
  };

  explicit RangeAllocator(uint64_t size) { add(0, size); }

  std::optional<uint64_t> allocate(uint64_t length);
  /// Allocates the given range. Returns false if any part of it is in use.
  bool claim(uint64_t start, uint64_t length);
  uint64_t largest() const { return by_length_.empty() ? 0 : by_length_.rbegin()->first; }
  /// Up to `count` free ranges, the largest first.
  std::vector<Range> largest_ranges(size_t count) const;
  /// The start of a free range of `length` that does not overlap `excluded`. Allocates nothing.
  std::optional<uint64_t> find_outside(Range excluded, uint64_t length) const;
  /// Frees exactly one range that allocate() or claim() allocated.
  void free(uint64_t start, uint64_t length);

 private:
  void add(uint64_t start, uint64_t length);
  void remove(uint64_t start, uint64_t length);

  // The free ranges, indexed in two ways.
  std::map<uint64_t, uint64_t> length_by_start_;
  std::set<std::pair<uint64_t, uint64_t>> by_length_;
};

}  // namespace xfer::impl
