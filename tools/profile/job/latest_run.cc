#include "profile/job/latest_run.h"

#include <fmt/ranges.h>

#include <numeric>
#include <set>

#include "core/text.h"

namespace xfer::impl::profile {
namespace {

using Traces = std::vector<RankTrace>;

auto recency_of(const RankTrace& trace) {
  return std::pair(!trace.calls.empty(), trace.extent.end);
}

auto recency_of(const Traces& run) {
  std::pair latest{false, kEarliest};
  for (const RankTrace& trace : run) latest = std::max(latest, recency_of(trace));
  return latest;
}

/// For each of xfer's traces, the first of its run. Traces that share a group are of one run.
std::vector<size_t> runs_of(const Traces& traces) {
  std::vector<size_t> runs(traces.size());
  std::iota(runs.begin(), runs.end(), 0);
  const auto first_of = [&](size_t trace) {
    while (runs[trace] != trace) trace = runs[trace] = runs[runs[trace]];
    return trace;
  };
  std::map<Name, size_t> seen;
  for (size_t trace = 0; trace < traces.size(); ++trace) {
    const auto join = [&](Name group) {
      const size_t own = first_of(trace);
      const size_t other = first_of(seen.try_emplace(group, trace).first->second);
      runs[std::max(own, other)] = std::min(own, other);
    };
    for (const auto& [group, rank] : traces[trace].groups) join(group);
    if (traces[trace].groups.empty()) join(0);
  }
  for (size_t trace = 0; trace < runs.size(); ++trace) runs[trace] = first_of(trace);
  return runs;
}

Traces latest_xfer_run(Traces traces) {
  if (traces.empty()) return traces;
  const std::vector<size_t> runs = runs_of(traces);
  const auto latest =
      std::ranges::max_element(traces, {}, [](const RankTrace& each) { return recency_of(each); });
  const size_t chosen = runs[latest - traces.begin()];
  Traces run;
  for (size_t trace = 0; trace < traces.size(); ++trace) {
    if (runs[trace] == chosen) run.push_back(std::move(traces[trace]));
  }
  return run;
}

/// A trace without a rank is of no job, unless none has one. Returns whether it numbered them.
bool number_or_drop_unranked(Traces& traces) {
  const auto has_rank = [](const RankTrace& each) { return each.rank.has_value(); };
  if (traces.empty() || std::ranges::any_of(traces, has_rank)) {
    std::erase_if(traces, std::not_fn(has_rank));
    return false;
  }
  for (int rank = 0; RankTrace& trace : traces) trace.rank = rank++;
  return true;
}

bool overlap(Span one, Span other) { return one.begin <= other.end && other.begin <= one.end; }

Span numbers_of(const Steps& steps) {
  return steps.ends.empty()
             ? Span{0, kLatest}
             : Span{steps.first_number, steps.first_number + std::ssize(steps.ends) - 1};
}

void keep_cycles_with(StepRange steps, Traces& traces) {
  const auto lacks_them = [&](const RankTrace& each) {
    return !overlap(numbers_of(each.steps), {steps.first, steps.last});
  };
  if (!std::ranges::all_of(traces, lacks_them)) std::erase_if(traces, lacks_them);
}

/// "6-10, 17-21", or nothing unless the traces are of several cycles.
std::string list_cycles(const Traces& traces) {
  constexpr size_t kMostListed = 8;
  std::map<int64_t, int64_t> cycles;
  for (const RankTrace& each : traces) {
    if (!each.steps.ends.empty()) cycles[each.steps.first_number] = numbers_of(each.steps).end;
  }
  if (cycles.size() < 2) return "";
  std::vector<std::string> ranges;
  for (const auto& [first, last] : cycles) {
    if (ranges.size() < kMostListed) ranges.push_back(fmt::format("{}-{}", first, last));
  }
  return fmt::format("{}{}", fmt::join(ranges, ", "),
                     cycles.size() > kMostListed ? " and more" : "");
}

/// Other profilers write a file for each rank and cycle, with nothing that names the run. Hosts'
/// clocks may be far apart, so a trace is not old merely because it misses the newest in time. It
/// is if it also meets a trace that its rank has since replaced.
void drop_earlier_cycles(Traces& traces) {
  if (traces.empty()) return;
  std::ranges::sort(traces, std::greater{}, [](const RankTrace& each) { return recency_of(each); });
  std::set<std::optional<int>> seen;
  std::vector<Span> replaced;
  std::erase_if(traces, [&](const RankTrace& each) {
    if (seen.insert(each.rank).second) return false;
    replaced.push_back(each.extent);
    return true;
  });
  const RankTrace& newest = traces.front();
  const auto is_older = [&](const RankTrace& each) {
    const auto meets = [&](Span span) { return overlap(span, each.extent); };
    return (each.ranks != newest.ranks && each.ranks != 0 && newest.ranks != 0) ||
           !overlap(numbers_of(each.steps), numbers_of(newest.steps)) ||
           (!meets(newest.extent) && std::ranges::any_of(replaced, meets));
  };
  traces.erase(std::remove_if(traces.begin() + 1, traces.end(), is_older), traces.end());
}

/// The XFER_TRACE that the same process wrote while it was profiled, or null.
RankTrace* calls_beside(const RankTrace& profiled, Traces& traced) {
  const auto found = std::ranges::find_if(traced, [&](const RankTrace& each) {
    const Span extent{shifted(profiled.extent.begin, each.clock_shift),
                      shifted(profiled.extent.end, each.clock_shift)};
    return each.rank == profiled.rank && overlap(extent, each.extent);
  });
  return found == traced.end() ? nullptr : &*found;
}

/// The profile tells what the rank did between calls, and xfer's trace tells more of the calls.
void take_calls(RankTrace& profiled, RankTrace traced, const SymbolTable& symbols) {
  profiled.shift(traced.clock_shift);
  std::erase_if(profiled.calls,
                [&](const Call& call) { return symbols.kinds[call.kind].is_xfer_annotation; });
  Timeline blocked;
  for (const Call& call : traced.calls) {
    if (!profiled.extent.holds(call.span.begin)) continue;
    profiled.calls.push_back(call);
    if (call.blocks_main_thread) blocked.append(call.span, 1);
  }
  // An operator may call a communicator directly, and then seems to compute while it waits.
  if (!profiled.source().has_device) profiled.timeline = profiled.timeline.without(blocked);
  std::ranges::sort(profiled.calls, {}, [](const Call& call) { return call.span.begin; });
  profiled.work.insert(profiled.work.end(), traced.work.begin(), traced.work.end());
  std::ranges::sort(profiled.work, {}, &WorkSize::time);
  profiled.sources.push_back(traced.source());
  profiled.host = traced.host;
  profiled.has_shared_clock = true;
  profiled.failed_calls = traced.failed_calls;
  profiled.groups = std::move(traced.groups);
  profiled.link_samples = std::move(traced.link_samples);
  profiled.dispatches = std::move(traced.dispatches);
  profiled.shows_only_launches = false;
}

/// Both kinds of trace if all ranks have both, or else the kind that more ranks have, or else the
/// later run.
Traces choose(Traces traced, Traces profiled, const SymbolTable& symbols) {
  const auto pairs = static_cast<size_t>(std::ranges::count_if(
      profiled, [&](const RankTrace& each) { return calls_beside(each, traced) != nullptr; }));
  if (pairs == 0) {
    const bool is_traced_later = !traced.empty() && recency_of(traced) >= recency_of(profiled);
    return std::move(is_traced_later ? traced : profiled);
  }
  if (pairs < traced.size() || pairs < profiled.size()) {
    return std::move(traced.size() >= profiled.size() ? traced : profiled);
  }
  for (RankTrace& each : profiled)
    take_calls(each, std::move(*calls_beside(each, traced)), symbols);
  return profiled;
}

void warn_of_missing_ranks(Job& job) {
  constexpr size_t kMostListed = 100'000;
  std::set<std::optional<int>> present;
  for (const RankTrace& trace : job.ranks) present.insert(trace.rank);
  std::vector<int> missing;
  for (int rank = 0; rank < job.ranks.front().ranks && missing.size() < kMostListed; ++rank) {
    if (!present.contains(rank)) missing.push_back(rank);
  }
  job.lacks_ranks = !missing.empty();
  if (job.lacks_ranks) {
    job.warnings.push_back(fmt::format(
        "there is no trace of {}, which may be what the others wait for", format_ranks(missing)));
  }
}

}  // namespace

Job latest_run(std::vector<RankTrace> traces, std::optional<StepRange> steps,
               const SymbolTable& symbols) {
  Traces traced;
  Traces profiled;
  for (RankTrace& trace : traces) {
    (trace.source().profiler == Profiler::kXfer ? traced : profiled).push_back(std::move(trace));
  }
  Job job;
  traced = latest_xfer_run(std::move(traced));
  const bool has_guessed = number_or_drop_unranked(traced);
  if (number_or_drop_unranked(profiled) || has_guessed) {
    job.warnings.emplace_back(
        "the traces do not tell their ranks; they are numbered by their names' order");
  }
  if (const std::string cycles = list_cycles(profiled); !cycles.empty() && !steps) {
    job.warnings.push_back(
        fmt::format("the profiler's cycles have the steps {}; the latest is used, unless steps of "
                    "another are chosen",
                    cycles));
  }
  if (steps) keep_cycles_with(*steps, profiled);
  drop_earlier_cycles(profiled);
  job.ranks = choose(std::move(traced), std::move(profiled), symbols);
  std::ranges::sort(job.ranks, {},
                    [](const RankTrace& each) { return std::tie(each.rank, each.source().path); });

  if (const size_t used = job.ranks.size() * job.ranks.front().sources.size();
      used < traces.size()) {
    job.warnings.push_back(
        fmt::format("left out {} of {} traces, which are of other runs or cycles, or of a profiler "
                    "that only some ranks ran",
                    traces.size() - used, traces.size()));
  }
  warn_of_missing_ranks(job);
  return job;
}

}  // namespace xfer::impl::profile
