#pragma once

#include <algorithm>
#include <condition_variable>
#include <functional>
#include <mutex>

#include "core/clock.h"

namespace xfer::impl {

/// Lets whoever starts a long wait do something meanwhile, and end the wait by throwing.
class Interrupt {
 public:
  static constexpr Duration kInterval = std::chrono::milliseconds(5);

  Interrupt() = default;
  /// Once `check` has thrown, it must throw every time.
  explicit Interrupt(std::function<void()> check) : check_(std::move(check)) {}

  void check() const {
    if (check_) check_();
  }

  /// As `changed.wait_until(lock, deadline, is_done)`.
  template <class Predicate>
  bool wait(std::condition_variable& changed, std::unique_lock<std::mutex>& lock, Time deadline,
            Predicate is_done) const {
    if (!check_) return changed.wait_until(lock, deadline, is_done);
    while (!changed.wait_until(lock, std::min(deadline, Clock::now() + kInterval), is_done)) {
      if (Clock::now() >= deadline) return false;
      lock.unlock();
      check_();
      lock.lock();
    }
    return true;
  }

 private:
  std::function<void()> check_;
};

}  // namespace xfer::impl
