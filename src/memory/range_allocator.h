#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>

namespace xfer::impl {

/// Hands out ranges of [0, size), best fit first, and joins freed neighbours.
class RangeAllocator {
 public:
  explicit RangeAllocator(uint64_t size) { add(0, size); }

  std::optional<uint64_t> allocate(uint64_t length);
  /// Takes a given range, unless some of it is taken.
  bool claim(uint64_t start, uint64_t length);
  uint64_t largest() const { return by_length_.empty() ? 0 : by_length_.rbegin()->first; }
  /// Takes back exactly what one of those gave.
  void free(uint64_t start, uint64_t length);

 private:
  void add(uint64_t start, uint64_t length);
  void remove(uint64_t start, uint64_t length);

  // The free ranges, twice.
  std::map<uint64_t, uint64_t> length_by_start_;
  std::set<std::pair<uint64_t, uint64_t>> by_length_;
};

}  // namespace xfer::impl
