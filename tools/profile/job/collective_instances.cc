#include "profile/job/collective_instances.h"

#include <map>

namespace xfer::impl::profile {
namespace {

/// One rank's calls of one collective in one group, in the order of their numbers.
struct Series {
  size_t trace;
  std::vector<Index> calls;
  size_t next = 0;
};

using SeriesKey = std::pair<Name, Name>;

/// Calls without a number are numbered in their order.
void add_series(size_t trace, std::vector<Call>& calls, const SymbolTable& symbols,
                std::map<SeriesKey, std::vector<Series>>& all) {
  std::map<SeriesKey, std::vector<Index>> own;
  for (Index index = 0; index < calls.size(); ++index) {
    const CallKind& kind = symbols.kinds[calls[index].kind];
    if (kind.is_pairwise) continue;
    std::vector<Index>& series = own[{kind.group, kind.name}];
    series.push_back(index);
    if (calls[index].number == 0) calls[index].number = series.size();
  }
  for (auto& [key, series] : own) {
    std::ranges::sort(series, {},
                      [&](Index index) { return std::pair(calls[index].number, index); });
    series.shrink_to_fit();
    all[key].push_back({trace, std::move(series)});
  }
}

/// The ranks' next calls that have the lowest number.
void take_next(std::vector<Series>& ranks, Job& job, std::vector<Arrival>& arrivals) {
  const auto next_of = [&](const Series& series) {
    return series.next < series.calls.size()
               ? &job.ranks[series.trace].calls[series.calls[series.next]]
               : nullptr;
  };
  uint32_t lowest = UINT32_MAX;
  for (const Series& series : ranks) {
    if (const Call* const call = next_of(series)) lowest = std::min(lowest, call->number);
  }
  arrivals.clear();
  for (Series& series : ranks) {
    Call* const call = next_of(series);
    if (call == nullptr || call->number != lowest) continue;
    arrivals.push_back({series.trace, call, call->span});
    ++series.next;
  }
}

/// Whether no rank can finish before all have begun.
bool needs_everyone(std::string_view name, double bytes) {
  if (name == "barrier") return true;
  return bytes > 0 && (name.ends_with("all_reduce") || name.ends_with("reduce_scatter") ||
                       name.ends_with("all_gather") || name == "all_to_all");
}

/// xfer aligns its ranks' clocks, though they drift apart in time. A host's ranks have one clock.
bool has_shared_clock(const Job& job, const SymbolTable& symbols,
                      std::span<const Arrival> arrivals) {
  const RankTrace& first = job.ranks[arrivals.front().trace];
  Span inside{kEarliest, kLatest};
  for (const Arrival& each : arrivals) {
    const RankTrace& own = job.ranks[each.trace];
    if (!own.has_shared_clock && !own.is_on_host_of(first)) return false;
    inside = {std::max(inside.begin, each.span.begin), std::min(inside.end, each.span.end)};
  }
  const Call& call = *arrivals.front().call;
  return !inside.is_none() ||
         !needs_everyone(symbols.names[symbols.kinds[call.kind].name], call.bytes);
}

}  // namespace

void for_each_collective_instance(Job& job, const SymbolTable& symbols,
                                  const InstanceVisitor& visit) {
  std::map<SeriesKey, std::vector<Series>> all;
  for (size_t trace = 0; trace < job.ranks.size(); ++trace) {
    add_series(trace, job.ranks[trace].calls, symbols, all);
    for (Call& call : job.ranks[trace].calls) {
      const Arrival alone{trace, &call, call.span};
      if (symbols.kinds[call.kind].is_pairwise) visit({{&alone, 1}, false});
    }
  }

  std::vector<Arrival> arrivals;
  for (auto& [key, ranks] : all) {
    for (take_next(ranks, job, arrivals); !arrivals.empty(); take_next(ranks, job, arrivals)) {
      const bool is_aligned_on_ends = !has_shared_clock(job, symbols, arrivals);
      if (is_aligned_on_ends) {
        for (Arrival& each : arrivals) each.span = {each.span.begin - each.span.end, 0};
      }
      std::ranges::sort(arrivals, {},
                        [](const Arrival& each) { return std::pair(each.span.begin, each.trace); });
      visit({arrivals, is_aligned_on_ends});
    }
  }
}

}  // namespace xfer::impl::profile
