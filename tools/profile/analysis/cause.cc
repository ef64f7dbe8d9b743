#include "profile/analysis/cause.h"

#include <array>
#include <cctype>
#include <cmath>

#include "core/text.h"

namespace xfer::impl::profile {

bool is_worth_reporting(double cost, double largest, double run) {
  constexpr double kLeastShareOnce = 0.15;
  const bool recurs = cost - largest >= kLeastShareOfRun / 2 * run;
  return cost > 0 && cost >= (recurs ? kLeastShareOfRun : kLeastShareOnce) * run;
}

std::string_view key_of(CauseKind kind) {
  constexpr std::array kKeys = {
      "data_loader",       "operator",    "all_operators", "garbage_collection",
      "outside_operators", "uneven_work", "link",          "transfer"};
  return kKeys[static_cast<size_t>(kind)];
}

std::string describe(const Cause& cause, const Job& job) {
  const auto in = [](const std::string& name) { return name.empty() ? "" : ", in " + name; };
  switch (cause.kind) {
    case CauseKind::kDataLoader: return "the data loader";
    case CauseKind::kOperator: return "the operator " + cause.name + in(cause.within);
    case CauseKind::kAllOperators: return "operators in general";
    case CauseKind::kGarbageCollection: return "garbage collection";
    case CauseKind::kOutside:
      return job.has_operators() ? "time outside operators" + in(cause.name)
                                 : "time outside communication";
    case CauseKind::kUnevenWork:
      return fmt::format("uneven work, with {:.1f} times the {}", cause.ratio,
                         cause.name.empty() ? "input" : cause.name);
    case CauseKind::kLink: return "a slow link " + cause.name;
    case CauseKind::kTransfer: break;
  }
  return "transfers";
}

std::vector<int> ranks_of(const std::vector<size_t>& traces, const Job& job) {
  std::vector<int> ranks;
  ranks.reserve(traces.size());
  for (const size_t trace : traces) ranks.push_back(job.rank_of(trace));
  std::ranges::sort(ranks);
  return ranks;
}

std::string name_ranks(const std::vector<size_t>& traces, const Job& job) {
  if (traces.size() > 1 && traces.size() == job.ranks.size()) return "all ranks";
  const RankTrace& first = job.ranks[traces.front()];
  std::string text = format_ranks(ranks_of(traces, job));

  const auto is_beside_first = [&](const RankTrace& each) { return first.is_on_host_of(each); };
  // A job that has grown may have two ranks of one number.
  if (traces.size() == 1 && std::ranges::count(job.ranks, first.rank, &RankTrace::rank) > 1) {
    text += " of " + first.file_name();
  } else if (!std::ranges::all_of(job.ranks, is_beside_first) &&
             std::ranges::all_of(traces,
                                 [&](size_t each) { return is_beside_first(job.ranks[each]); })) {
    text += fmt::format(" (on {})", first.host);
  }
  return text;
}

std::string capitalized(std::string phrase) {
  phrase[0] = static_cast<char>(std::toupper(static_cast<unsigned char>(phrase[0])));
  return phrase;
}

std::vector<Cause> join_alike(std::vector<Cause> causes) {
  std::ranges::sort(causes, {}, [](const Cause& each) {
    return std::tuple(-std::abs(each.cost), each.kind, each.name, each.traces);
  });
  std::vector<Cause> joined;
  for (Cause& cause : causes) {
    const auto alike = std::ranges::find_if(joined, [&](const Cause& each) {
      return each.is_like(cause) && !each.traces.empty() && !cause.traces.empty() &&
             cause.cost / each.cost >= 0.5;
    });
    if (alike == joined.end()) {
      joined.push_back(std::move(cause));
    } else {
      alike->traces.insert(alike->traces.end(), cause.traces.begin(), cause.traces.end());
    }
  }
  return joined;
}

}  // namespace xfer::impl::profile
