#include "profile/analysis/group_speeds.h"

#include "profile/job/breakdown.h"
#include "profile/job/median.h"

namespace xfer::impl::profile {

void GroupSpeeds::add(const CollectiveInstance& instance, const SymbolTable& symbols) {
  const Call& call = *instance.arrivals.back().call;
  const CallKind& kind = symbols.kinds[call.kind];
  if (kind.is_xfer_call || kind.group == 0 || instance.arrivals.size() < 2 || call.bytes == 0)
    return;
  if (instance.arrivals.size() < kind.ranks) return;  // It may have waited for the missing rank.
  if (Members& members = members_[kind.group]; members.size() < instance.arrivals.size()) {
    members.clear();
    for (const Arrival& each : instance.arrivals) members.push_back(each.trace);
    std::ranges::sort(members);
  }
  times_[{kind.name, kind.format, call.bytes, instance.arrivals.size()}][kind.group].push_back(
      instance.transfer_time());
}

std::optional<Cause> GroupSpeeds::find_slow_group(const Job& job,
                                                  const SymbolTable& symbols) const {
  constexpr size_t kLeastCalls = 3;
  constexpr double kLeastGroupSlowdown = 1.5;
  std::map<Name, double> costs;
  for (const auto& [kind, groups] : times_) {
    std::vector<double> medians;
    for (const auto& [group, times] : groups) medians.push_back(median(times));
    const double usual = median(medians);
    for (size_t index = 0; const auto& [group, times] : groups) {
      const double own = medians[index++];
      if (times.size() < kLeastCalls || std::ranges::min(times) < kLeastGroupSlowdown * usual)
        continue;
      costs[group] += (own - usual) * static_cast<double>(times.size());
    }
  }
  if (costs.empty()) return std::nullopt;
  const auto [group, cost] =
      *std::ranges::max_element(costs, {}, [](const auto& each) { return each.second; });
  Cause cause{.kind = CauseKind::kLink, .cost = cost, .traces = members_.at(group)};
  cause.name = "among " + name_ranks(cause.traces, job);
  const std::vector<PhaseTimes> ranks = phases_by_rank(job, symbols, &Steps::whole);
  // A slower transfer costs nothing for as long as work hides it.
  for (const size_t trace : cause.traces) cause.cost = std::min(cause.cost, ranks[trace].blocked());
  const bool is_costly = is_worth_reporting(cause.cost, 0, mean_of(ranks).total());
  return is_costly ? std::optional(cause) : std::nullopt;
}

}  // namespace xfer::impl::profile
