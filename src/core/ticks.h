#pragma once

// The processor's own counter, which takes a third as long to read as the clock.

#include <cstdint>

#include "core/clock.h"

namespace xfer::impl {

class Ticks {
 public:
  Ticks();

  /// In no known unit. Where Linux does not trust the counter, it is the clock's.
  uint64_t now() const {
#ifdef __x86_64__
    if (has_counter_) return __builtin_ia32_rdtsc();
#endif
    return Clock::now().time_since_epoch().count();
  }

 private:
  bool has_counter_;
};

/// Turns recent ticks into the clock's time.
class TickScale {
 public:
  /// Call before converting ticks that were read since the last call.
  void update();

  Duration length_of(int64_t ticks) const {
    return Duration(static_cast<int64_t>(static_cast<double>(ticks) * rate_));
  }
  Time time_of(uint64_t tick) const {
    return latest_.time + length_of(static_cast<int64_t>(tick - latest_.tick));
  }

 private:
  struct Reading {
    uint64_t tick;
    Time time;
  };

  static Reading read();

  Reading first_ = read();
  Reading latest_ = first_;
  double rate_ = 1;
};

}  // namespace xfer::impl
