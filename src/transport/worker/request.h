#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "core/clock.h"
#include "core/error.h"

namespace xfer::impl {

class Worker;

/// An operation that has been posted, and that goes on in the background. This is the
/// implementation of xfer_request. Thread-safe.
class Request {
 public:
  /// The deadline of a wait that only the operation's own timeout limits.
  static constexpr Time kNoDeadline = Time::max();

  Request() = default;
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;
  virtual ~Request() = default;

  /// Once this is true, the operation has let go of its buffers.
  virtual bool is_done() const { return is_done_.load(std::memory_order_acquire); }

  /// Returns whether the operation has finished by `deadline`, and throws its failure. It also
  /// throws if the caller interrupts, and the operation then continues.
  virtual bool wait(Time deadline);
  /// Withdraws the operation if that is possible, and waits until it has finished. Throws
  /// XFER_TIMED_OUT if it has not by `deadline`.
  virtual void cancel(Time deadline);
  /// Like cancel(), for an owner that will not ask again. It returns only once the operation has
  /// let go of its buffers, and never throws.
  virtual void abandon();
  /// Starts the timeout of an operation that has none until a caller waits for it.
  virtual void start_timeout() {}

  /// Runs `callback` when the operation has finished: at once if it has, and otherwise on a
  /// callback thread, after the callbacks that were added before it.
  virtual void on_done(std::function<void()> callback);

  /// For the operation's owner, which calls it once.
  void complete(Worker& worker, std::optional<Error> failure);

 protected:
  /// Calls `action`, during which the operation cannot finish. Returns false instead if it has
  /// finished, and its owner may therefore be gone.
  template <class Action>
  bool unless_done(Action action) {
    const std::scoped_lock lock(mutex_);
    if (is_done_) return false;
    action();
    return true;
  }

 private:
  /// Returns when the operation has finished, or at `deadline`.
  virtual void make_progress(Time deadline);
  virtual void withdraw() {}
  /// Makes the operation end soon, whatever its peers do.
  virtual void abort() {}

  std::mutex mutex_;
  std::condition_variable finished_;
  std::atomic<bool> is_done_{false};
  std::optional<Error> failure_;
  std::vector<std::function<void()>> callbacks_;
};

/// Posts local work, which a callback thread runs.
std::shared_ptr<Request> post_task(std::function<void()> task);

}  // namespace xfer::impl
