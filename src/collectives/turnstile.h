#pragma once

#include <atomic>
#include <cstdint>

#include "core/doorbell.h"
#include "core/interrupt.h"

namespace xfer::impl {

/// Lets a communicator's collectives through one at a time, in the order in which they were made,
/// whichever threads and streams run them. Without contention it makes no system call.
///
/// Waiting here needs no deadline, since the calls ahead have theirs.
class Turnstile {
 public:
  /// Each ticket must be used for exactly one Turn, or later ones wait forever.
  uint64_t take_ticket() { return issued_.fetch_add(1, std::memory_order_relaxed); }
  uint64_t issued() const { return issued_.load(std::memory_order_relaxed); }

  /// Waits until all tickets before `ticket` have had their turn. False if the caller interrupts.
  bool wait_for(uint64_t ticket, bool is_interruptible = true) {
    while (serving_.load(std::memory_order_acquire) < ticket) {
      if (is_interruptible && caller::has_interrupted()) return false;
      const uint32_t armed = doorbell_.arm();
      for (const Duration nap : {Doorbell::kStoreTime, caller::kPause}) {
        if (serving_.load(std::memory_order_acquire) < ticket) doorbell_.sleep(armed, nap);
      }
    }
    return true;
  }

  class Turn {
   public:
    /// `on_interrupt` must end the calls that are ahead.
    template <class Function>
    Turn(Turnstile& turnstile, uint64_t ticket, Function on_interrupt)
        : turnstile_(turnstile), ticket_(ticket) {
      if (turnstile.wait_for(ticket)) return;
      on_interrupt();
      turnstile.wait_for(ticket, false);
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() {
      turnstile_.serving_.store(ticket_ + 1, std::memory_order_release);
      // A fence would wait until the call's last message has reached its reader's cache line.
      std::atomic_signal_fence(std::memory_order_seq_cst);
      turnstile_.doorbell_.ring_unfenced();
    }

   private:
    Turnstile& turnstile_;
    uint64_t ticket_;
  };

 private:
  std::atomic<uint64_t> issued_{0};
  std::atomic<uint64_t> serving_{0};
  Doorbell doorbell_;
};

}  // namespace xfer::impl
