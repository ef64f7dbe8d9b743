#pragma once

#include <atomic>
#include <cstdint>

#include "core/os/doorbell.h"

namespace xfer::impl {

/// A ticket lock that runs a communicator's collectives one at a time, in the order in which they
/// were called, whichever threads run them. Without contention it makes no system call.
class TicketLock {
 public:
  explicit TicketLock(int worker_event) : worker_event_(worker_event) {}

  /// Each ticket must be finished exactly once, or later ones wait forever.
  uint64_t take_ticket() { return issued_.fetch_add(1, std::memory_order_relaxed); }
  /// Takes a ticket only if its turn has come.
  bool try_to_take(uint64_t& ticket) {
    ticket = serving_.load(std::memory_order_acquire);
    uint64_t expected = ticket;
    return issued_.compare_exchange_strong(expected, ticket + 1, std::memory_order_relaxed);
  }
  uint64_t issued() const { return issued_.load(std::memory_order_relaxed); }

  /// Whether all tickets before `ticket` are finished.
  bool has_reached(uint64_t ticket) const {
    return serving_.load(std::memory_order_acquire) >= ticket;
  }

  void finish(uint64_t ticket) {
    serving_.store(ticket + 1, std::memory_order_release);
    // A real fence would wait until the call's last message has reached its reader's cache.
    // Backoff makes up for its absence by checking again after Doorbell::kStoreTime.
    std::atomic_signal_fence(std::memory_order_seq_cst);
    doorbell_.ring_unfenced(worker_event_);
  }

  /// It rings when a ticket is finished.
  DoorbellRef doorbell() { return {&doorbell_, worker_event_}; }

 private:
  std::atomic<uint64_t> issued_{0};
  std::atomic<uint64_t> serving_{0};
  Doorbell doorbell_;
  int worker_event_;
};

}  // namespace xfer::impl
