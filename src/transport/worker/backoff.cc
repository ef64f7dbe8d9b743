#include "transport/worker/backoff.h"

#include <fmt/format.h>

#include <algorithm>

namespace xfer::impl {
namespace {

/// Several times the cost of waking a sleeping thread. With less, two ranks can end up sleeping
/// alternately, each because the other was slow to wake.
constexpr Duration kYieldTime = std::chrono::microseconds(300);

}  // namespace

std::string describe_timeout(Duration timeout) {
  return fmt::format("timed out after {:g} s", to_seconds(timeout));
}

Pause Backoff::after_spinning(Progress progress, Sleeper sleeper) {
  const Time now = time_->now();
  if (!stalled_since_) stalled_since_ = now;
  const Duration waited = now - *stalled_since_;
  const bool may_yield = now >= sleeps_early_until_;
  if (waited < kYieldTime && may_yield) return {Pause::kYield};

  is_long_ = true;
  timed_out_ = waited >= timeout_;
  if (waited_ / kPollInterval < waited / kPollInterval) is_poll_due_ = true;
  if (waited_ / kLongStall < waited / kLongStall) has_stalled_long_ = true;
  waited_ = waited;
  if (timed_out_ || progress == Progress::kBusy) return {};

  if (!ticket_ || sleeper != armed_for_) {
    ticket_ = doorbell_->arm(sleeper);
    armed_for_ = sleeper;
    armed_at_ = time_->now();
    may_sleep_ = false;
    return {};
  }
  if (!may_sleep_) {
    // The next attempt catches whatever came just before the arming.
    may_sleep_ = now - armed_at_ >= Doorbell::kStoreTime;
    return {may_sleep_ || !may_yield ? Pause::kNone : Pause::kYield};
  }
  const Duration period = is_polling_ ? kPollInterval : kLongStall;
  const uint32_t ticket = *ticket_;
  ticket_.reset();
  may_sleep_ = false;
  return {Pause::kSleep, doorbell_, ticket,
          std::min(timeout_ - waited, period - (waited % period))};
}

}  // namespace xfer::impl
