#include "core/interrupt.h"

#include "core/error.h"

namespace xfer::impl::caller {
namespace {

struct Check {
  xfer_interrupt_fn function = nullptr;
  void* context = nullptr;
  Time due;  ///< Zero until the first wait.
};

constinit thread_local Check current;  // NOLINT(bugprone-throwing-static-initialization)

}  // namespace

void set_interrupt(xfer_interrupt_fn check, void* context) { current = {check, context, {}}; }

bool may_interrupt() { return current.function != nullptr; }

bool has_interrupted() {
  if (!may_interrupt()) return false;
  const Time now = Clock::now();
  if (current.due == Time()) current.due = now + kPause;
  if (now < current.due) return false;
  if (current.function(current.context) != 0) return true;
  current.due = now + kPause;
  return false;
}

void fail_interrupted() { fail(XFER_ABORTED, "the wait was interrupted"); }

}  // namespace xfer::impl::caller
