#include "profile/reports/analysis.h"

#include <filesystem>
#include <map>

#include "core/error.h"
#include "profile/reports/collective_instances.h"
#include "profile/reports/inputs.h"
#include "profile/reports/job.h"

namespace xfer::impl::profile {
namespace {

/// What the busiest link carries for each byte of a call, as NCCL's tests reckon it.
double bus_factor(std::string_view name, double ranks) {
  const double others = ranks > 0 ? (ranks - 1) / ranks : 0;
  if (name.ends_with("all_reduce")) return 2 * others;
  for (const char* parted : {"gather", "scatter", "all_to_all", "dispatch", "combine"}) {
    if (name.find(parted) != std::string_view::npos) return others;
  }
  return 1;
}

/// How long the ranks that came earlier were in the call without the last.
double wait_of(const Arrival& early, const Arrival& last) {
  return Span{early.span.begin, std::min(early.span.end, last.span.begin)}.length();
}

class BandwidthTable {
 public:
  void add(const CollectiveInstance& instance, const NameTable& names) {
    const Arrival& last = instance.arrivals.back();
    const Collective& call = *last.call;
    Kind kind{names[call.name], call.bytes, names[call.format], names[call.method],
              std::max<size_t>(call.ranks, instance.arrivals.size())};
    if (call.is_pairwise) kind.ranks = 2;
    Span together = last.span;
    double wait = call.is_pairwise ? static_cast<double>(call.wait) : 0;
    for (const Arrival& each : instance.arrivals) {
      together.end = std::max(together.end, each.span.end);
      kind.bytes = std::max(kind.bytes, each.call->bytes);
      wait += wait_of(each, last);
    }
    OpStats& sums = sums_[kind];
    sums.times.push_back(together.length());
    sums.time += together.length();
    sums.wait += wait / static_cast<double>(instance.arrivals.size());
  }

  Table table() {
    Table table{"bandwidth", "Bandwidth"};
    table.columns = {{"name", "collective"},
                     {"bytes", "bytes", Unit::kBytes},
                     {"format", "format"},
                     {"algorithm", "algorithm"},
                     {"ranks", "ranks", Unit::kCount},
                     {"calls", "calls", Unit::kCount},
                     {"total_us", "total", Unit::kMicroseconds},
                     {"median_us", "median", Unit::kMicroseconds},
                     {"algbw", "algbw", Unit::kGigabytesPerSecond},
                     {"busbw", "busbw", Unit::kGigabytesPerSecond},
                     {"mean_wait_us", "mean wait", Unit::kMicroseconds}};
    table.charted = "algbw";
    std::vector<Row> rows;
    std::vector<double> weights;
    for (auto& [kind, sums] : sums_) {
      const auto middle = sums.times.begin() + std::ssize(sums.times) / 2;
      std::ranges::nth_element(sums.times, middle);
      const auto calls = static_cast<double>(sums.times.size());
      const auto ranks = static_cast<double>(kind.ranks);
      const double divisor = kind.bytes > 0 ? *middle : 0;
      rows.push_back({std::string(kind.name), kind.bytes, std::string(kind.format),
                      std::string(kind.method), ranks, calls, microseconds(sums.time),
                      microseconds(*middle), quotient(kind.bytes, divisor),
                      quotient(kind.bytes * bus_factor(kind.name, ranks), ranks > 1 ? divisor : 0),
                      microseconds(sums.wait / calls)});
      weights.push_back(sums.time + sums.wait);
    }
    table.set_rows(std::move(rows));
    table.weight = [weights = std::move(weights)](size_t row) { return weights[row]; };
    return table;
  }

 private:
  struct Kind {
    std::string_view name;
    double bytes;
    std::string_view format;
    std::string_view method;
    size_t ranks;

    auto operator<=>(const Kind&) const = default;
  };

  struct OpStats {
    std::vector<double> times;
    double time = 0;
    double wait = 0;
  };

  std::map<Kind, OpStats> sums_;
};

struct Lateness {
  int rank = 0;
  std::string file;  ///< A job that has grown may have two ranks of one number.
  double calls = 0;
  double times_last = 0;
  double cost = 0;   ///< What the others waited for it, summed over them.
  double delay = 0;  ///< What they waited for it alone, once for each call.
  double waited = 0;
};

void add_lateness(const CollectiveInstance& instance, std::vector<Lateness>& ranks) {
  const Arrival& last = instance.arrivals.back();
  const std::span others = instance.arrivals.first(instance.arrivals.size() - 1);
  if (others.empty()) return;
  Lateness& late = ranks[last.trace];
  Arrival rest{0, nullptr, others.back().span};
  for (const Arrival& early : others) {
    ++ranks[early.trace].calls;
    ranks[early.trace].waited += wait_of(early, last);
    late.cost += wait_of(early, last);
    rest.span.end = std::max(rest.span.end, early.span.end);
  }
  ++late.calls;
  if (last.span.begin > others.back().span.begin) ++late.times_last;
  late.delay += wait_of(rest, last);
}

Table lateness_table(const std::vector<Lateness>& ranks) {
  Table table{"ranks", "Ranks"};
  table.columns = {{"rank", "rank", Unit::kCount},
                   {"calls", "calls", Unit::kCount},
                   {"times_last", "times last", Unit::kCount},
                   {"share_last", "share last", Unit::kRatio},
                   {"cost_us", "others waited", Unit::kMicroseconds},
                   {"delay_us", "delay", Unit::kMicroseconds},
                   {"waited_us", "itself waited", Unit::kMicroseconds},
                   {"file", "file"}};
  table.charted = "delay_us";
  std::vector<Row> rows;
  rows.reserve(ranks.size());
  for (const Lateness& each : ranks) {
    rows.push_back({static_cast<double>(each.rank), each.calls, each.times_last,
                    quotient(each.times_last, each.calls), microseconds(each.cost),
                    microseconds(each.delay), microseconds(each.waited), each.file});
  }
  table.set_rows(std::move(rows));
  return table;
}

// By delay, and not by cost: a rank that has waited for another in one group is late in the next,
// but no later than that other.
void name_straggler(const std::vector<Lateness>& ranks, Report& report) {
  const Lateness& worst = ranks.front();
  double all_delays = 0;
  for (const Lateness& each : ranks) all_delays += each.delay;
  report.facts.emplace_back("straggler",
                            worst.cost > 0 ? Cell(static_cast<double>(worst.rank)) : Cell());
  if (worst.calls == 0) {
    report.findings.emplace_back("No collective is in two traces, so nothing tells who is late.");
    return;
  }
  if (worst.cost == 0) {
    report.findings.emplace_back("No rank waited for another in a collective.");
    return;
  }
  const bool is_ambiguous = std::ranges::count(ranks, worst.rank, &Lateness::rank) > 1;
  report.findings.push_back(fmt::format(
      "Rank {}{} holds the others up most: it arrives last in {} of {} calls ({:.0f}%).",
      worst.rank, is_ambiguous ? " of " + worst.file : "", worst.times_last, worst.calls,
      100 * worst.times_last / worst.calls));
  report.findings.push_back(fmt::format(
      "It delayed them by {}, {:.0f}% of all delay. The others together waited {} for it.",
      format_time(microseconds(worst.delay)), 100 * worst.delay / std::max(all_delays, 1.0),
      format_time(microseconds(worst.cost))));
}

void warn_of_blind_spots(std::span<const Profile> job, Report& report) {
  size_t failures = 0;
  double pairwise_wait = 0;
  bool mixes_groups = false;
  for (const Profile& profile : job) {
    for (const Collective& call : profile.collectives) {
      if (call.has_failed) ++failures;
      if (call.is_pairwise) pairwise_wait += static_cast<double>(call.wait);
      if (call.group == 0 && profile.has_subgroups) mixes_groups = true;
    }
  }
  if (failures > 0)
    report.warnings.push_back(fmt::format("left out {} calls that failed", failures));
  if (pairwise_wait > 0) {
    report.findings.push_back(
        fmt::format("Sends and receives waited {}, which is put down to no rank.",
                    format_time(microseconds(pairwise_wait))));
  }
  if (mixes_groups) {
    report.warnings.emplace_back(
        "the job has several groups, and these traces do not say which made a call, so calls may "
        "be mismatched and the wrong rank named; those of XFER_TRACE do");
  }
}

}  // namespace

Report analyze(std::vector<Profile> profiles) {
  Report report{"xfer analyze"};
  const std::vector<Profile> job = latest_job(std::move(profiles), report.warnings);
  std::vector<Lateness> ranks;
  for (const Profile& profile : job) {
    ranks.push_back({profile.rank.value_or(0),
                     valid_utf8(std::filesystem::path(profile.path).filename().string())});
    add_input(report, fmt::format("rank {}", ranks.back().rank), profile);
  }

  BandwidthTable bandwidths;
  size_t instances = 0;
  size_t guesses = 0;
  for_each_collective_instance(job, [&](const CollectiveInstance& instance) {
    bandwidths.add(instance, job[instance.arrivals.back().trace].names);
    add_lateness(instance, ranks);
    ++instances;
    if (instance.is_aligned_on_ends) ++guesses;
  });
  if (instances == 0) fail(XFER_INVALID_ARGUMENT, "the traces have no collective that succeeded");
  std::ranges::sort(ranks, std::greater{}, [](const Lateness& each) {
    return std::tuple(each.delay, each.cost, each.calls, -each.rank);
  });
  name_straggler(ranks, report);
  warn_of_blind_spots(job, report);
  if (guesses > 0 && job.size() > 1) {
    report.findings.push_back(fmt::format(
        "The ranks share no clock in {} of {} calls, where all are taken to have ended at once.",
        guesses, instances));
  }
  report.tables = {lateness_table(ranks), bandwidths.table()};
  return report;
}

}  // namespace xfer::impl::profile
