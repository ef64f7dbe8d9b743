#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>

#include "command/job.h"
#include "command/options.h"
#include "core/clock.h"

namespace xfer::bench {

/// Turns each rank's time into the same number of seconds on all ranks.
inline double combine_times(Job& job, Average average, impl::Duration elapsed) {
  elapsed = std::max(elapsed, impl::Duration(1));
  const double seconds = impl::to_seconds(elapsed);
  switch (average) {
    case Average::kRankZero: return job.max(job.rank() == 0 ? seconds : 0);
    case Average::kMean:
      return impl::to_seconds(impl::Duration(job.sum(elapsed.count()))) / job.size();
    case Average::kShortest: return -job.max(-seconds);
    case Average::kLongest: break;
  }
  return job.max(seconds);
}

/// The seconds that `call` takes, when all ranks start together.
template <class Call>
double time_everywhere(Job& job, Average average, Call call) {
  job.barrier();
  const impl::Time start = impl::Clock::now();
  call();
  return combine_times(job, average, impl::Clock::now() - start);
}

/// Times one side of a comparison, round by round. `call` must make timing.posted_together() calls.
template <class Call>
class RoundTimer {
 public:
  RoundTimer(Call call, const TimingOptions& timing, Job& job)
      : call_(std::move(call)),
        job_(job),
        timing_(timing),
        steps_(timing.aggregated / timing.posted_together()),
        iterations_(timing.iterations.value_or(1)) {
    constexpr double kRoundSeconds = 5e-3;
    for (int64_t i = 0; i < timing.warmup; ++i) call_();
    while (!timing.iterations) {
      const double seconds = combine_times(job_, Average::kLongest, run_round());
      if (seconds > kRoundSeconds / 2) break;
      const double enough = kRoundSeconds / seconds * static_cast<double>(iterations_);
      iterations_ = std::min(100 * iterations_, static_cast<int64_t>(std::ceil(enough)));
    }
  }

  /// Runs one round, and returns the seconds per call.
  double round() {
    return combine_times(job_, timing_.average, run_round()) /
           static_cast<double>(iterations_ * timing_.aggregated);
  }

 private:
  impl::Duration run_round() {
    // An untimed call warms the caches again after the other side's round.
    call_();
    if (timing_.blocking != Blocking::kUntimedBarrier) return time_steps(iterations_ * steps_);
    impl::Duration total{};
    for (int64_t i = 0; i < iterations_; ++i) total += time_steps(steps_);
    return total;
  }

  impl::Duration time_steps(int64_t steps) {
    const bool has_timed_barriers = timing_.blocking == Blocking::kWaitAndBarrier;
    job_.barrier();
    const impl::Time start = impl::Clock::now();
    for (int64_t i = 0; i < steps; ++i) {
      call_();
      if (has_timed_barriers) job_.barrier();
    }
    return impl::Clock::now() - start;
  }

  Call call_;
  Job& job_;
  TimingOptions timing_;
  int64_t steps_;  ///< The uses of `call_` in an iteration.
  int64_t iterations_;
};

}  // namespace xfer::bench
