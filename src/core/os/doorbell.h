#pragma once

#include <atomic>
#include <cstdint>

#include "core/clock.h"

namespace xfer::impl {

/// A futex on which threads sleep until some state changes. While nobody sleeps, ringing costs one
/// load. It works across processes, and zeroed memory is a valid Doorbell.
///
/// The sleeper arms, checks the state, and sleeps. The waker changes the state, fences, and rings.
/// With a full fence on both sides, at least one of them sees the other's write.
///
/// A thread cannot sleep on many futexes. The Worker, which watches many doorbells, sleeps on an
/// eventfd instead, and a waker must pass that descriptor if the Worker may have armed.
class Doorbell {
 public:
  /// Many times longer than a store takes to become visible to other cores.
  static constexpr Duration kStoreTime = std::chrono::microseconds(10);

  enum class Sleeper : uint8_t { kCaller = 1, kWorker = 2 };

  uint32_t arm(Sleeper sleeper = Sleeper::kCaller) {
    const auto bit = static_cast<uint32_t>(sleeper);
    const uint32_t ticket = word_.fetch_or(bit) | bit;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return ticket;
  }

  /// Returns after a ring since arm(), after `limit`, or spuriously.
  void sleep(uint32_t ticket, Duration limit);
  bool has_rung_since(uint32_t ticket) const { return (word_ | kArmed) != (ticket | kArmed); }

  /// Rings without a fence, so it may miss a sleeper that arms while the caller's stores are in
  /// flight. Such a sleeper must check again kStoreTime after arming, and may rely on the ring only
  /// for latency.
  void ring_unfenced(int worker_event = -1) {
    if ((word_.load(std::memory_order_relaxed) & kArmed) != 0) wake_all(worker_event);
  }

  void ring(int worker_event = -1) {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    ring_unfenced(worker_event);
  }

 private:
  /// A bit for each Sleeper. The bits above count the rings.
  static constexpr uint32_t kArmed = 3;

  void wake_all(int worker_event);

  std::atomic<uint32_t> word_{0};
};

/// A doorbell, with the eventfd of the Worker in the process that owns it.
struct DoorbellRef {
  void ring() const { doorbell->ring(worker_event); }
  void ring_unfenced() const { doorbell->ring_unfenced(worker_event); }

  Doorbell* doorbell = nullptr;
  int worker_event = -1;
};

}  // namespace xfer::impl
