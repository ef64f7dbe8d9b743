#include "collectives/waiter.h"

#include <algorithm>

namespace xfer::impl {
namespace {

/// Several times what waking a sleeper takes. With less, two ranks can fall into sleeping by
/// turns, each because the other was slow to wake.
constexpr Duration kYieldTime = std::chrono::microseconds(300);

}  // namespace

void Waiter::wait(Progress progress) {
  const Time now = time_.now();
  if (!stalled_since_) stalled_since_ = now;
  const Duration waited = now - *stalled_since_;
  if (waited < kYieldTime) {
    time_.yield();
    return;
  }
  is_long_ = true;
  timed_out_ = waited >= timeout_;
  if (waited_ / kNap < waited / kNap) has_napped_ = true;
  if (waited_ / kLongStall < waited / kLongStall) has_stalled_long_ = true;
  waited_ = waited;
  if (timed_out_ || progress == Progress::kBusy) return;
  // The attempt between arming and sleeping catches whatever came just before the arming.
  if (const auto ticket = std::exchange(ticket_, std::nullopt)) {
    const Duration period = sleeps_in_naps_ ? kNap : kLongStall;
    time_.sleep(doorbell_, *ticket, std::min(timeout_ - waited, period - (waited % period)));
  } else {
    ticket_ = doorbell_.arm();
  }
}

}  // namespace xfer::impl
