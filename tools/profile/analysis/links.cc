#include "profile/analysis/links.h"

#include <fmt/ranges.h>

#include <cmath>
#include <set>

#include "profile/job/breakdown.h"
#include "profile/job/median.h"

namespace xfer::impl::profile {
namespace {

/// How many times as long as a usual one a slow link takes.
constexpr double kLeastLinkSlowdown = 3;
/// Likewise for a link that carries more than any usual one. It is the bottleneck anyway, and the
/// links behind it may stall little only because it paces them.
constexpr double kLeastBusiestLinkSlowdown = 10;
/// Slow links that have no host in common are more often noise, and must cost this share of the
/// run.
constexpr double kLeastShareScattered = 0.25;

/// The links that are far slower than the others.
struct SlowLinks {
  std::vector<Link> links;
  double usual_pace = 0;  ///< The stall for each byte on the others.
};

/// Where all links are saturated, the one whose messages come last hides the stalls of the others.
/// Those that they do show have the same rate. With few stalls, a rate is only noise.
bool is_as_fast(const Link& link, const Link& others) {
  return others.stall_bytes >= 0.05 * others.bytes &&
         1.25 * link.stall_bytes * others.stall > others.stall_bytes * link.stall;
}

/// `links` has the worst first. Nothing unless that is far slower than all that are not suspects.
std::optional<SlowLinks> test_suspects(const std::vector<Link>& links,
                                       const std::function<bool(const Link&)>& is_suspect) {
  const Link& worst = links.front();
  // One hiccup on a link that carries little says nothing of its speed.
  const auto pace_of = [&](const Link& link) {
    return link.stall / std::max(link.bytes, worst.bytes / 4);
  };
  std::vector<double> paces;
  double most_bytes = 0;
  Link others{};
  for (const Link& link : links) {
    if (is_suspect(link)) continue;
    paces.push_back(pace_of(link));
    most_bytes = std::max(most_bytes, link.bytes);
    others.bytes += link.bytes;
    others.stall += link.stall;
    others.stall_bytes += link.stall_bytes;
  }
  if (paces.empty() || is_as_fast(worst, others)) return std::nullopt;
  const bool is_busiest = worst.bytes > 1.25 * most_bytes;
  const double least =
      (is_busiest ? kLeastBusiestLinkSlowdown : kLeastLinkSlowdown) * std::ranges::max(paces);
  if (pace_of(worst) < least) return std::nullopt;
  SlowLinks slow{.usual_pace = median(paces)};
  std::ranges::copy_if(links, std::back_inserter(slow.links), [&](const Link& link) {
    return is_suspect(link) && link.stall >= worst.stall / 20 && pace_of(link) >= least;
  });
  return slow;
}

/// A host's slow sending also delays its acknowledgements, and with them what it receives.
std::optional<SlowLinks> find_slow_host(const std::vector<Link>& links) {
  const std::string& source = links.front().from_host;
  const std::string& target = links.front().to_host;
  const auto none = std::optional<std::string>();
  for (const auto& ends : {std::pair{std::optional(source), none},
                           {none, target},
                           {source, source},
                           {target, target}}) {
    auto slow = test_suspects(links, [&](const Link& link) {
      return link.from_host == ends.first || link.to_host == ends.second;
    });
    if (slow) return slow;
  }
  return std::nullopt;
}

/// "from node2", "to node2", "to and from node2", "from node1 to node2", or "from each of" a list.
std::string name_links(const std::vector<Link>& links,
                       std::optional<std::string_view>& common_host) {
  constexpr ptrdiff_t kMostListed = 8;
  std::set<std::pair<std::string_view, std::string_view>> pairs;
  for (const Link& link : links) pairs.emplace(link.from_host, link.to_host);
  const auto [from, to] = *pairs.begin();
  if (pairs.size() == 1) return fmt::format("from {} to {}", from, to);
  if (pairs.size() == 2 && pairs.contains({to, from}))
    return fmt::format("between {} and {}", from, to);
  for (const std::string_view host : {from, to}) {
    const auto sent = std::ranges::count_if(pairs, [&](auto pair) { return pair.first == host; });
    const auto received =
        std::ranges::count_if(pairs, [&](auto pair) { return pair.second == host; });
    if (sent + received != std::ssize(pairs)) continue;
    common_host = host;
    if (sent > 0 && received > 0) return fmt::format("to and from {}", host);
    return fmt::format("{} {}", sent > 0 ? "from" : "to", host);
  }
  std::set<std::string_view> sources;
  std::set<std::string_view> targets;
  for (const auto& [source, target] : pairs) {
    sources.insert(source);
    targets.insert(target);
  }
  const bool are_sources = sources.size() <= targets.size();
  const auto& hosts = are_sources ? sources : targets;
  const std::vector listed(hosts.begin(),
                           std::next(hosts.begin(), std::min(std::ssize(hosts), kMostListed)));
  return fmt::format("{} each of {}{}", are_sources ? "from" : "to", fmt::join(listed, ", "),
                     std::ssize(hosts) > kMostListed ? " and more" : "");
}

/// No link costs more than the rank that was least blocked has lost in communication. Waiting
/// counts too, since a slow link lets some ranks finish a call long before others.
double least_blocked_time(const Job& job, const std::vector<PhaseTimes>& ranks) {
  double least = INFINITY;
  for (size_t trace = 0; trace < ranks.size(); ++trace) {
    least = std::min(least, ranks[trace].blocked());
    if (job.ranks[trace].stall > 0) least = std::min(least, job.ranks[trace].stall);
  }
  return least;
}

/// How long a link took for its bytes. A stall begins only once a message's first packets are in.
double time_on(const Link& link) {
  constexpr double kMostUnseen = 2;
  return link.stall * std::clamp(link.bytes / std::max(link.stall_bytes, 1.0), 1.0, kMostUnseen);
}

Cause cause_of(const SlowLinks& slow, const Job& job, const std::vector<PhaseTimes>& ranks) {
  std::optional<std::string_view> host;
  Cause cause{.kind = CauseKind::kLink, .name = name_links(slow.links, host)};
  std::set<size_t> traces;
  for (const Link& link : slow.links) {
    if (!host || link.from_host == host) traces.insert(link.from);
    if (!host || link.to_host == host) traces.insert(link.to);
    cause.cost += time_on(link) - slow.usual_pace * link.bytes;
  }
  cause.traces.assign(traces.begin(), traces.end());
  // An algorithm may use these links in turn or at once, so their times need not add up.
  cause.cost = std::min(
      cause.cost, least_blocked_time(job, ranks) - slow.usual_pace * slow.links.front().bytes);
  return cause;
}

}  // namespace

std::vector<Link> links_of(const Job& job) {
  std::map<std::pair<Name, int>, size_t> members;
  for (size_t trace = 0; trace < job.ranks.size(); ++trace) {
    for (const auto& [group, rank] : job.ranks[trace].groups) members[{group, rank}] = trace;
  }
  std::vector<Link> links;
  for (size_t to = 0; to < job.ranks.size(); ++to) {
    const Span run = job.ranks[to].steps.whole();
    std::map<size_t, Link> inbound;
    for (const LinkSample& sample : job.ranks[to].link_samples) {
      const auto from = members.find({sample.group, sample.peer});
      // A sample is taken at the end of a call, which may also be the end of a step.
      const bool is_in_run = run.begin < sample.time && sample.time <= run.end;
      if (from == members.end() || !is_in_run || sample.bytes == 0) continue;
      Link& link = inbound.try_emplace(from->second, Link{from->second, to}).first->second;
      link.bytes += sample.bytes;
      link.stall += sample.stall;
      link.stall_bytes += sample.stall_bytes;
      link.longest_stall = std::max(link.longest_stall, sample.stall);
    }
    for (const auto& [from, link] : inbound) links.push_back(link);
  }
  // Containers on different hosts may have one name.
  const bool are_named = std::ranges::none_of(links, [&](const Link& link) {
    return job.ranks[link.from].host == job.ranks[link.to].host;
  });
  const auto host_of = [&](size_t trace) {
    return are_named ? job.ranks[trace].host : fmt::format("rank {}", job.rank_of(trace));
  };
  for (Link& link : links) {
    link.from_host = host_of(link.from);
    link.to_host = host_of(link.to);
  }
  std::ranges::sort(links, {},
                    [](const Link& link) { return std::tuple(-link.stall, link.from, link.to); });
  return links;
}

Table link_table(const std::vector<Link>& links, const Job& job) {
  Table table{"links", "Links"};
  table.columns = {
      {"from", "from rank", Unit::kCount}, {"to", "to rank", Unit::kCount},
      {"from_host", "from host"},          {"to_host", "to host"},
      {"bytes", "bytes", Unit::kBytes},    {"stall_us", "stalled", Unit::kMicroseconds}};
  table.charted = "stall_us";
  std::vector<Row> rows;
  rows.reserve(links.size());
  for (const Link& link : links) {
    rows.push_back({static_cast<double>(job.rank_of(link.from)),
                    static_cast<double>(job.rank_of(link.to)), link.from_host, link.to_host,
                    link.bytes, microseconds(link.stall)});
  }
  table.set_rows(std::move(rows));
  return table;
}

std::optional<Cause> find_slow_link(const std::vector<Link>& links, const Job& job,
                                    const SymbolTable& symbols) {
  if (links.empty() || links.front().stall == 0) return std::nullopt;
  std::optional<SlowLinks> slow = find_slow_host(links);
  const bool is_scattered = !slow;
  const auto stalls = [&](const Link& link) { return link.stall > links.front().stall / 10; };
  if (is_scattered && !stalls(links[links.size() / 2])) slow = test_suspects(links, stalls);
  if (!slow || slow->links.empty()) return std::nullopt;

  const std::vector<PhaseTimes> ranks = phases_by_rank(job, symbols, &Steps::whole);
  const double run = mean_of(ranks).total();
  const Cause cause = cause_of(*slow, job, ranks);
  double stall = 0;
  double once = 0;
  for (const Link& link : slow->links) {
    stall += link.stall;
    once += link.longest_stall;
  }
  const double measured = std::min(stall, cause.cost);
  const bool is_costly = is_worth_reporting(measured, measured * once / stall, run) &&
                         (!is_scattered || measured >= kLeastShareScattered * run);
  return is_costly ? std::optional(cause) : std::nullopt;
}

}  // namespace xfer::impl::profile
