#include "profile/job/breakdown.h"

#include <numeric>

namespace xfer::impl::profile {
namespace {

/// Where calls overlap, waiting goes before transfer: but for the wait, that transfer would have
/// run beside the rank's work.
int priority_of(const Activity& activity) {
  if (activity.hides_communication) return 3;
  if (activity.phase == Phase::kWaiting) return 2;
  return activity.phase == Phase::kTransfer ? 1 : 0;
}

void add_to_timeline(RankTrace& trace, SymbolTable& symbols) {
  std::map<Name, std::pair<ActivityId, ActivityId>> activities;
  Timeline waits;
  Timeline calls;
  for (const Call& call : trace.calls) {
    const Name name = symbols.kinds[call.kind].name;
    const auto [known, is_new] = activities.try_emplace(name);
    if (is_new) {
      known->second = {symbols.activities.intern({Phase::kWaiting, name}),
                       symbols.activities.intern({Phase::kTransfer, name})};
    }
    const Nanos ready = std::min(call.span.begin + static_cast<Nanos>(call.wait), call.span.end);
    waits.append({call.span.begin, ready}, known->second.first);
    calls.append(call.span, known->second.second);
  }
  const auto priority = [&](ActivityId id) { return priority_of(symbols.activities[id]); };
  trace.timeline =
      Timeline::overlay(trace.timeline, Timeline::overlay(waits, calls, priority), priority);
}

void add_traffic(RankTrace& trace, const SymbolTable& symbols, std::vector<Traffic>& by_step) {
  const Steps& steps = trace.steps;
  for (const Call& call : trace.calls) {
    if (!symbols.kinds[call.kind].has_traffic || !steps.whole().holds(call.span.begin)) continue;
    by_step.resize(steps.ends.size());
    by_step[std::ranges::upper_bound(steps.ends, call.span.begin) - steps.ends.begin()] +=
        call.traffic;
    trace.traffic = trace.traffic.value_or(Traffic{}) + call.traffic;
    // A receive whose data trickles in makes progress at every poll.
    trace.stall += symbols.kinds[call.kind].is_pairwise ? call.span.length() : call.stall;
  }
}

}  // namespace

void add_communication(Job& job, SymbolTable& symbols) {
  for (RankTrace& trace : job.ranks) {
    add_to_timeline(trace, symbols);
    add_traffic(trace, symbols, job.step_traffic);
    for (const Call& call : trace.calls) {
      if (call.is_sync_point) trace.sync_points.push_back(call.span.end);
    }
    std::ranges::sort(trace.sync_points);
    trace.sync_points.shrink_to_fit();
    trace.calls = std::vector<Call>();
  }
}

double PhaseTimes::total() const { return std::accumulate(times.begin(), times.end(), 0.0); }

PhaseTimes PhaseTimes::operator/(double divisor) const {
  PhaseTimes quotient = *this;
  for (double& time : quotient.times) time /= divisor;
  return quotient;
}

PhaseTimes phases_of(const RankTrace& trace, Span span, const SymbolTable& symbols) {
  PhaseTimes phases;
  trace.timeline.for_each(span, [&](Span part, ActivityId activity) {
    phases.times[static_cast<size_t>(symbols.activities[activity].phase)] += part.length();
  });
  return phases;
}

std::vector<PhaseTimes> phases_by_rank(const Job& job, const SymbolTable& symbols,
                                       const std::function<Span(const Steps&)>& span_of) {
  std::vector<PhaseTimes> ranks;
  ranks.reserve(job.ranks.size());
  for (const RankTrace& trace : job.ranks) {
    ranks.push_back(phases_of(trace, span_of(trace.steps), symbols));
  }
  return ranks;
}

PhaseTimes mean_of(const std::vector<PhaseTimes>& ranks) {
  PhaseTimes sum;
  for (const PhaseTimes& each : ranks) {
    std::ranges::transform(sum.times, each.times, sum.times.begin(), std::plus{});
  }
  return sum / static_cast<double>(ranks.size());
}

Usage usage_of(const RankTrace& trace, Span span, double scale) {
  Usage usage;
  trace.timeline.for_each(span, [&](Span part, ActivityId activity) {
    usage.times[activity] += scale * part.length();
  });
  for (auto size = std::ranges::lower_bound(trace.work, span.begin, {}, &WorkSize::time);
       size != trace.work.end() && size->time < span.end; ++size) {
    usage.work[size->name] += scale * size->elements;
  }
  return usage;
}

}  // namespace xfer::impl::profile
