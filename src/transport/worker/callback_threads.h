#pragma once

#include <functional>
#include <memory>

#include "net/event_loop.h"

namespace xfer::impl {

/// Runs users' functions, which may block, and even wait for each other. One thread serves as long
/// as they return promptly. More are started while tasks are held up, and end when they fall idle.
/// Thread-safe.
class CallbackThreads {
 public:
  enum class Length : uint8_t {
    kShort,  ///< The task waits its turn, unless the tasks ahead of it turn out to block.
    kLong,   ///< The task is expected to block, so it starts at once and holds up no other.
  };

  CallbackThreads();
  CallbackThreads(const CallbackThreads&) = delete;
  CallbackThreads& operator=(const CallbackThreads&) = delete;
  /// No task may be left. A task's own destruction may cause this.
  ~CallbackThreads();

  /// `task` must not throw.
  void run(std::function<void()> task, Length length);

 private:
  struct State;

  /// Adds a thread if tasks wait, and none has finished, for `delay`. Runs on the event loop.
  void watch(Duration delay);

  std::shared_ptr<State> state_;
  EventLoop loop_;
  Timer timer_{loop_};
};

}  // namespace xfer::impl
