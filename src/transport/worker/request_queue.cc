#include "transport/worker/request_queue.h"

#include <algorithm>
#include <thread>

#include "core/interrupt.h"
#include "transport/worker/worker.h"

namespace xfer::impl {

RequestQueue::Attendance::Attendance(RequestQueue& queue, Purpose purpose)
    : queue_(queue), purpose_(purpose) {
  ++queue_.references_;
  ++queue_.callers_;
}

RequestQueue::Attendance::~Attendance() {
  // The backlog is read second. Of two callers that leave together, the last sees what both posted.
  const bool is_last = --queue_.callers_ == 0;
  const Backlog backlog = queue_.backlog();
  std::atomic<Time>& until = queue_.attended_until_;
  if (purpose_ == Purpose::kWait) {
    until.store(backlog == Backlog::kMoving ? Time() : Clock::now() + kGraceAfterWait,
                std::memory_order_relaxed);
  } else if (purpose_ == Purpose::kPost && backlog == Backlog::kWaiting) {
    until.store(std::max(until.load(), Clock::now() + kGraceAfterPost), std::memory_order_relaxed);
  }
  if (backlog != Backlog::kNone) is_last ? queue_.worker_.schedule(queue_) : queue_.wake_callers();
  --queue_.references_;
}

bool RequestQueue::pause_until(const Pause& pause, Time deadline) {
  if (pause.kind == Pause::kSpin) {
    pause.take(ClockSource::of_system());
    return true;
  }
  const Duration left = deadline - Clock::now();
  pause.at_most(caller::may_interrupt() ? std::min(left, caller::kCheckInterval) : left)
      .take(ClockSource::of_system());
  caller::check_interrupt();
  return left > Duration();
}

void RequestQueue::close() {
  while (references_ > 0) {
    wake_callers();
    std::this_thread::yield();
  }
  worker_.forget(*this);
}

}  // namespace xfer::impl
