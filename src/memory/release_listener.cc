#include "memory/release_listener.h"

#include <mutex>
#include <vector>

#include "core/os/fork.h"

namespace xfer::impl {
namespace {

struct ReleaseListeners {
  struct Entry {
    std::weak_ptr<ReleaseListener> listener;
    ForkGuard fork_guard;
  };

  static ReleaseListeners& get() {
    static auto* const instance = new ReleaseListeners;
    return *instance;
  }

  std::mutex& mutex = make_fork_safe_mutex();
  std::vector<Entry> entries;
};

}  // namespace

void ReleaseListener::add(std::weak_ptr<ReleaseListener> listener) {
  ReleaseListeners::Entry entry{std::move(listener), {}};
  auto& [mutex, entries] = ReleaseListeners::get();
  const std::scoped_lock lock(mutex);
  std::erase_if(entries, [](const auto& each) { return each.listener.expired(); });
  entries.push_back(std::move(entry));
}

void ReleaseListener::notify_all(const BufferView& range) {
  std::unique_lock lock(ReleaseListeners::get().mutex);
  const auto entries = ReleaseListeners::get().entries;
  lock.unlock();
  for (const auto& [weak, fork_guard] : entries) {
    if (const auto listener = fork_guard.inherited() ? nullptr : weak.lock())
      listener->on_release(range);
  }
}

}  // namespace xfer::impl
