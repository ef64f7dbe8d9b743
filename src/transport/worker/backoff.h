#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "core/clock_source.h"
#include "core/cpu.h"
#include "core/os/doorbell.h"
#include "transport/worker/progress.h"

namespace xfer::impl {

/// What a thread does between two attempts to advance a call.
struct Pause {
  enum Kind : uint8_t { kNone, kSpin, kYield, kSleep };

  Pause at_most(Duration longest) const {
    return {kind, doorbell, ticket, std::clamp(longest, {}, limit)};
  }

  /// Takes the pause on a caller's thread.
  void take(ClockSource& time) const {
    if (kind == kSpin) {
      relax_cpu();
    } else if (kind == kYield) {
      time.yield();
    } else if (kind == kSleep) {
      time.sleep(*doorbell, ticket, limit);
    }
  }

  Kind kind = kNone;
  // A sleep lasts until the armed doorbell rings, or for `limit`.
  Doorbell* doorbell = nullptr;
  uint32_t ticket = 0;
  Duration limit{};
};

/// The wait policy between attempts to advance a call: spin briefly, then yield the core, then
/// sleep. A short wait makes no system call, and a long one leaves the core to other ranks.
class Backoff {
 public:
  using Sleeper = Doorbell::Sleeper;

  /// The longest sleep after start_polling(), for events that do not ring the doorbell.
  static constexpr Duration kPollInterval = std::chrono::milliseconds(100);
  /// The longest sleep otherwise.
  static constexpr Duration kLongStall = 12 * kPollInterval;

  /// `oversubscribed` means that ranks outnumber cores, so spinning would only delay the peer.
  Backoff(ClockSource& time, Doorbell& doorbell, Duration timeout, bool oversubscribed)
      : time_(&time),
        doorbell_(&doorbell),
        timeout_(timeout),
        max_spins_(oversubscribed ? 0 : kSpins) {}

  /// Call this after each attempt that did not finish the call.
  Pause next(Progress progress, Sleeper sleeper = Sleeper::kCaller) {
    if (progress == Progress::kMoved) {
      spins_ = 0;
      stalled_since_.reset();
      ticket_.reset();
      may_sleep_ = false;
      waited_ = {};
      is_long_ = timed_out_ = false;
      return {};
    }
    if (spins_ == max_spins_) return after_spinning(progress, sleeper);
    ++spins_;
    return {Pause::kSpin};
  }

  /// Whether the wait is long enough to look for its cause. A sleep only follows an attempt for
  /// which this was true.
  bool is_long() const { return is_long_; }
  /// Whether the next pause may sleep, so that only the doorbell ends it.
  bool is_armed() const { return may_sleep_; }
  bool timed_out() const { return timed_out_; }
  Duration timeout() const { return timeout_; }

  /// Sleeps at once until `time`, and never yields.
  void sleep_early_until(Time time) { sleeps_early_until_ = time; }
  void start_polling() { is_polling_ = true; }
  /// True once for each kLongStall in which nothing has moved.
  bool has_stalled_long() { return std::exchange(has_stalled_long_, false); }
  /// True once for each kPollInterval in which nothing has moved.
  bool is_poll_due() { return std::exchange(is_poll_due_, false); }

 private:
  static constexpr uint32_t kSpins = 512;  ///< Some 20 microseconds.

  Pause after_spinning(Progress progress, Sleeper sleeper);

  ClockSource* time_;
  Doorbell* doorbell_;
  Duration timeout_;
  uint32_t max_spins_;
  uint32_t spins_ = 0;
  std::optional<Time> stalled_since_;
  std::optional<uint32_t> ticket_;
  Sleeper armed_for_ = Sleeper::kCaller;
  Time armed_at_;
  Time sleeps_early_until_ = Time::min();
  bool may_sleep_ = false;
  Duration waited_{};
  bool is_polling_ = false;
  bool is_poll_due_ = false;
  bool has_stalled_long_ = false;
  bool is_long_ = false;
  bool timed_out_ = false;
};

/// "timed out after 5 s".
std::string describe_timeout(Duration timeout);

}  // namespace xfer::impl
