#pragma once

#include <cstdint>
#include <functional>

#include "core/os/file_descriptor.h"
#include "net/event_loop.h"

namespace xfer::impl {

/// Watches descriptors for threads that usually poll them but are about to sleep. Unlike a
/// ReadWatcher, with which Asio wakes for every packet, it costs the loop nothing until armed.
class Poller {
 public:
  using Task = std::function<void()>;

  explicit Poller(EventLoop& loop);

  /// Runs `task` once on the loop when `descriptor` has any of epoll's `events`. It replaces an
  /// earlier request for the descriptor. Any thread may call it. `task` must live until the loop
  /// stops, or until disarm() on the loop's thread.
  void arm(int descriptor, uint32_t events, Task& task);
  void disarm(int descriptor);

 private:
  void dispatch();

  FileDescriptor epoll_;
  ReadWatcher watcher_;
};

}  // namespace xfer::impl
