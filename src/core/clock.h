#pragma once

#include <chrono>

namespace xfer::impl {

using Clock = std::chrono::steady_clock;
using Duration = Clock::duration;
using Time = Clock::time_point;

/// The range of a timeout, in seconds. A deadline that far away still fits a Time.
inline constexpr double kShortestTimeout = 1e-3;
inline constexpr double kLongestTimeout = 1e9;

inline double to_seconds(Duration duration) {
  return std::chrono::duration<double>(duration).count();
}

inline Duration from_seconds(double seconds) {
  return std::chrono::round<Duration>(std::chrono::duration<double>(seconds));
}

}  // namespace xfer::impl
