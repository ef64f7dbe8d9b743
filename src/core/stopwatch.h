#pragma once

#include <cstdint>
#include <optional>

#include "core/ticks.h"

namespace xfer::impl {

/// Splits the time of a call that advances by attempts. What is neither waiting nor kernel time is
/// transfer. Until it is started, it does nothing.
class Stopwatch {
 public:
  /// In ticks.
  struct Times {
    uint64_t begin = 0;
    uint64_t end = 0;
    uint64_t waiting = 0;
    uint64_t kernel = 0;
  };

  enum class Work : uint8_t { kTransfer, kKernel };

  /// While it exists, time counts as `work`, even in an attempt that comes to nothing.
  class Lap {
   public:
    Lap(Stopwatch& watch, Work work) : watch_(watch), work_(work), begin_(watch.now()) {}
    Lap(const Lap&) = delete;
    Lap& operator=(const Lap&) = delete;
    ~Lap() {
      const uint64_t length = watch_.now() - begin_;
      watch_.attempt_began_ += length;
      if (work_ == Work::kKernel) watch_.times_.kernel += length;
    }

   private:
    Stopwatch& watch_;
    Work work_;
    uint64_t begin_;
  };

  void start(Ticks ticks) {
    ticks_ = ticks;
    times_ = {attempt_began_ = now()};
  }

  /// Comes after an attempt, and the pause that followed it.
  void end_attempt(bool has_moved) {
    if (!ticks_) return;
    const uint64_t ended = now();
    if (!has_moved && ended > attempt_began_) times_.waiting += ended - attempt_began_;
    attempt_began_ = ended;
  }

  const Times& stop() {
    times_.end = now();
    return times_;
  }

 private:
  uint64_t now() const { return ticks_ ? ticks_->now() : 0; }

  std::optional<Ticks> ticks_;
  Times times_;
  uint64_t attempt_began_ = 0;
};

}  // namespace xfer::impl
