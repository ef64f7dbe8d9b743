#include "profile/job/steps.h"

#include <ranges>

#include "profile/job/period.h"

namespace xfer::impl::profile {
namespace {

/// Keeps `count` steps, after the first `skipped`.
void keep_range(Steps& steps, size_t skipped, size_t count) {
  steps.begin = steps[skipped].begin;
  steps.first_number += static_cast<int64_t>(skipped);
  steps.ends.erase(steps.ends.begin(), steps.ends.begin() + static_cast<ptrdiff_t>(skipped));
  steps.ends.resize(count);
  if (steps.host_leads.empty()) return;
  steps.host_leads.erase(steps.host_leads.begin(),
                         steps.host_leads.begin() + static_cast<ptrdiff_t>(skipped));
}

/// When the first rank entered this rank's first call, unless the rank's operators begin earlier.
Nanos start_of(const RankTrace& trace, const Job& job) {
  if (trace.has_operators || trace.calls.empty()) return trace.extent.begin;
  const Call& own = trace.calls.front();
  float longest = own.wait;
  for (const RankTrace& other : job.ranks) {
    if (other.calls.empty()) continue;
    const Call& call = other.calls.front();
    if (call.kind == own.kind && call.number == own.number) longest = std::max(longest, call.wait);
  }
  return own.span.begin - static_cast<Nanos>(longest - own.wait);
}

bool find_periodic_steps(Job& job, const SymbolTable& symbols) {
  std::vector<std::vector<Nanos>> ends = find_period_ends(job, symbols);
  const auto [fewest, most] = std::ranges::minmax(ends | std::views::transform(std::ranges::size));
  if (fewest == 0) return false;
  for (size_t trace = 0; trace < ends.size(); ++trace) {
    job.ranks[trace].steps = {start_of(job.ranks[trace], job), std::move(ends[trace])};
  }
  // When a job is killed, its ranks' traces lack their last calls. But if only a few ranks lack
  // many, those have left the job or joined it, and the others' steps must not be cut down to
  // theirs.
  const auto is_short = [&](const RankTrace& each) {
    return 5 * each.steps.ends.size() < 4 * most;
  };
  const auto short_ranks = static_cast<size_t>(std::ranges::count_if(job.ranks, is_short));
  if (short_ranks > 0 && 2 * short_ranks < job.ranks.size()) return false;
  const Steps& first = job.ranks.front().steps;
  const double step = first.whole().length() / static_cast<double>(first.ends.size());
  if (fewest < most &&
      std::ranges::any_of(
          job.ranks,
          [&](const RankTrace& each) {
            return static_cast<double>(std::abs(each.steps.ends[0] - first.ends[0])) > 2 * step;
          })) {
    return false;
  }
  if (short_ranks > 0) {
    job.warnings.push_back(
        fmt::format("only the first {} of {} steps are in all traces", fewest, most));
  }
  // The first step includes the program's start-up.
  const size_t skipped = fewest > kLeastRepeats ? 1 : 0;
  for (RankTrace& trace : job.ranks) keep_range(trace.steps, skipped, fewest - skipped);
  return true;
}

}  // namespace

void keep_common_steps(Job& job) {
  int64_t first = 0;
  size_t count = SIZE_MAX;
  for (const RankTrace& trace : job.ranks) first = std::max(first, trace.steps.first_number);
  const auto skipped_by = [&](const Steps& steps) {
    return static_cast<size_t>(first - steps.first_number);
  };
  for (const RankTrace& trace : job.ranks) {
    const size_t own = trace.steps.ends.size();
    count = std::min(count, own - std::min(own, skipped_by(trace.steps)));
  }
  if (count == 0) return;
  job.step_source = StepSource::kProfiler;
  for (RankTrace& trace : job.ranks) {
    const size_t skipped = skipped_by(trace.steps);
    keep_range(trace.steps, skipped, count);
    if (skipped == 0) continue;
    std::erase_if(trace.calls,
                  [&](const Call& call) { return call.span.begin < trace.steps.begin; });
  }
}

void infer_steps(Job& job, const SymbolTable& symbols) {
  if (find_periodic_steps(job, symbols)) {
    job.step_source = StepSource::kCalls;
    return;
  }
  for (RankTrace& trace : job.ranks) trace.steps = {start_of(trace, job), {trace.extent.end}};
}

void keep_steps(Job& job, StepRange range) {
  if (job.step_source == StepSource::kNone) {
    fail(XFER_INVALID_ARGUMENT,
         "the traces show no steps: no ProfilerStep, and no calls that repeat");
  }
  const StepRange all{job.step_number(0), job.step_number(job.steps() - 1)};
  const StepRange kept{std::max(range.first, all.first), std::min(range.last, all.last)};
  if (kept.last < kept.first) {
    fail(XFER_INVALID_ARGUMENT, "the traces have only the steps from {} to {}", all.first,
         all.last);
  }
  for (RankTrace& trace : job.ranks) {
    keep_range(trace.steps, kept.first - all.first, kept.last - kept.first + 1);
    std::erase_if(trace.calls,
                  [&](const Call& call) { return !trace.steps.whole().holds(call.span.begin); });
  }
}

}  // namespace xfer::impl::profile
