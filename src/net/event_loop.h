#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "core/clock.h"

namespace boost::asio {
class io_context;  // NOLINT(readability-identifier-naming)
}

namespace xfer::impl {

/// One owner's share of the process's event loop. The loop is a single library thread that waits
/// for all sockets and timers with Boost.Asio, and otherwise sleeps. It runs for as long as any
/// EventLoop exists. Heartbeats depend on it, so a callback must not block.
///
/// Objects that are built on an EventLoop may be used only on that thread, or by their owner before
/// start() and after stop(). Destroying such an object cancels its callbacks, and is allowed from
/// within one of them.
class EventLoop {
  struct Gate;

 public:
  EventLoop();
  EventLoop(const EventLoop&) = delete;
  EventLoop& operator=(const EventLoop&) = delete;
  ~EventLoop();

  /// Until this is called, this owner's callbacks are held back.
  void start();
  /// Waits for this owner's running callback, and drops its pending ones.
  void stop();

  /// Runs `task` on the loop's thread. Any thread may call it.
  void post(std::function<void()> task);
  /// Like post(), but waits for the task. On the loop's thread, it runs the task at once, ahead of
  /// those that were posted. Call it between start() and stop().
  void call(std::function<void()> task);

  boost::asio::io_context& context();

  /// A completion handler for Asio that obeys start() and stop().
  template <class Handler>
  struct Gated {
    void operator()(auto... results) {
      if (gate->state == Gate::State::kOpen) {
        handler(results...);
      } else if (gate->state == Gate::State::kNew) {
        gate->held.emplace_back(
            [handler = std::move(handler), results...] { handler(results...); });
      }
    }

    std::shared_ptr<Gate> gate;
    Handler handler;
  };

  template <class Handler>
  Gated<Handler> gated(Handler handler) const {
    return {gate_, std::move(handler)};
  }

 private:
  class Thread;

  /// Used only on the loop's thread.
  struct Gate {
    enum class State : uint8_t { kNew, kOpen, kClosed };

    State state = State::kNew;
    std::vector<std::function<void()>> held;
  };

  std::shared_ptr<Thread> thread_;
  std::shared_ptr<Gate> gate_ = std::make_shared<Gate>();
  bool is_started_ = false;
};

/// A one-shot timer whose task runs on the loop's thread.
class Timer {
 public:
  explicit Timer(EventLoop& loop);
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  ~Timer();

  /// Replaces any pending task.
  void set(Duration delay, std::function<void()> task);
  void cancel();

 private:
  struct State;

  EventLoop& loop_;
  std::shared_ptr<State> state_;
};

/// Waits for a descriptor to become readable. The descriptor must outlive the watcher. While the
/// watcher exists, any incoming data wakes the loop's thread.
class ReadWatcher {
 public:
  ReadWatcher(EventLoop& loop, int descriptor);
  ReadWatcher(const ReadWatcher&) = delete;
  ReadWatcher& operator=(const ReadWatcher&) = delete;
  ~ReadWatcher();

  /// Calls `task` once.
  void when_readable(std::function<void()> task);

 private:
  struct State;

  EventLoop& loop_;
  std::shared_ptr<State> state_;
};

}  // namespace xfer::impl
