#pragma once

#include <memory>
#include <mutex>

#include "core/os/fork.h"

namespace xfer::impl {

/// Returns the process's T. It is created on first use, and destroyed with its last reference. A
/// forked child gets its own, and must leak any reference to its parent's.
template <class T>
std::shared_ptr<T> process_singleton() {
  struct Slot {
    std::mutex& mutex = make_fork_safe_mutex();
    std::weak_ptr<T> instance;
    ForkGuard fork_guard;

    std::shared_ptr<T> find() const { return fork_guard.inherited() ? nullptr : instance.lock(); }
  };
  static auto* const slot = new Slot;
  {
    const std::scoped_lock lock(slot->mutex);
    if (auto found = slot->find()) return found;
  }

  // Not under the lock, because descriptors take another fork-safe mutex.
  auto made = std::make_shared<T>();
  const ForkGuard of_this_process;
  const std::scoped_lock lock(slot->mutex);
  if (auto found = slot->find()) return found;
  slot->instance = made;
  slot->fork_guard = of_this_process;
  return made;
}

}  // namespace xfer::impl
