#pragma once

#include <cstdint>
#include <functional>

#include "bootstrap/event_loop.h"
#include "core/descriptor.h"

namespace xfer::impl {

/// Waits for descriptors on behalf of threads that usually poll them. Unlike a Watch, it costs the
/// loop nothing while nobody has asked: Asio would wake for every packet.
class Waker {
 public:
  using Task = std::function<void()>;

  explicit Waker(EventLoop& loop);

  /// From any thread: runs `task` on the loop once, when `descriptor` has any of epoll's `events`.
  /// It replaces an earlier request for the descriptor. The task must last until the loop stops.
  void ask(int descriptor, uint32_t events, Task& task);

 private:
  void serve();

  Descriptor epoll_;
  Watch watch_;
};

}  // namespace xfer::impl
