#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

namespace xfer::impl::profile {

/// Times are whole nanoseconds, since a double cannot hold a time of day that finely. Their sums
/// are doubles, which are exact up to 104 days and cannot overflow.
using Nanos = int64_t;

/// Within these bounds, no sum or difference of two times overflows.
inline constexpr Nanos kEarliest = -100'000'000'000'000'000;
inline constexpr Nanos kLatest = 4'000'000'000'000'000'000;
inline constexpr Nanos kLongest = 10'000'000'000'000'000;

/// `time` moved by `by`, but not out of the bounds.
constexpr Nanos shifted(Nanos time, Nanos by) { return std::clamp(time + by, kEarliest, kLatest); }

struct Span {
  Nanos begin = 0;
  Nanos end = 0;

  /// The empty span, which cover() then extends.
  static constexpr Span none() {
    return {std::numeric_limits<Nanos>::max(), std::numeric_limits<Nanos>::min()};
  }

  bool is_none() const { return end < begin; }
  double length() const { return is_none() ? 0 : static_cast<double>(end - begin); }
  bool holds(Nanos time) const { return begin <= time && time < end; }
  void cover(Span other) { *this = {std::min(begin, other.begin), std::max(end, other.end)}; }
};

}  // namespace xfer::impl::profile
