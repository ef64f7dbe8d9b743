#include "profile/analysis/job_comparison.h"

#include <cmath>

#include "core/text.h"
#include "profile/analysis/attribution.h"
#include "profile/analysis/links.h"
#include "profile/analysis/stragglers.h"
#include "profile/analysis/time_tables.h"
#include "profile/job/synchronization.h"
#include "profile/reports/inputs.h"

namespace xfer::impl::profile {
namespace {

/// One of the two runs, ready to compare.
struct Run {
  Run(ComparedJob compared, SymbolTable& symbols) : job(std::move(compared.job)) {
    synchronize(job, symbols);
    if (compared.steps) keep_steps(job, *compared.steps);
    add_communication(job, symbols);
    phases = phases_by_rank(job, symbols, &Steps::whole);
  }

  PhaseTimes mean_step_of(size_t trace) const { return phases[trace] / steps; }
  Usage mean_usage_of(size_t trace) const {
    return usage_of(job.ranks[trace], job.ranks[trace].steps.whole(), 1 / steps);
  }

  Job job;
  std::vector<PhaseTimes> phases;
  double steps = 1;  ///< What its times are divided by.
};

struct RankPair {
  size_t base;
  size_t comparison;
  /// What takes longer than it did, and with a negative cost, what takes less long.
  std::vector<Cause> changes;
};

std::vector<RankPair> pair_ranks(const Job& base, const Job& comparison) {
  std::map<int, size_t> unpaired;
  for (size_t trace = base.ranks.size(); trace-- > 0;) unpaired[base.rank_of(trace)] = trace;
  std::vector<RankPair> pairs;
  for (size_t trace = 0; trace < comparison.ranks.size(); ++trace) {
    if (const auto other = unpaired.extract(comparison.rank_of(trace))) {
      pairs.push_back({other.mapped(), trace});
    }
  }
  if (pairs.empty()) fail(XFER_INVALID_ARGUMENT, "the two folders have no rank in common");
  return pairs;
}

class JobComparer {
 public:
  JobComparer(ComparedJob base, ComparedJob comparison, SymbolTable& symbols)
      : symbols_(symbols),
        base_(std::move(base), symbols),
        other_(std::move(comparison), symbols),
        pairs_(pair_ranks(base_.job, other_.job)),
        has_steps_(base_.job.step_source != StepSource::kNone &&
                   other_.job.step_source != StepSource::kNone) {
    for (Run* run : {&base_, &other_})
      run->steps = has_steps_ ? static_cast<double>(run->job.steps()) : 1;
    before_ = mean_of(base_.phases) / base_.steps;
    after_ = mean_of(other_.phases) / other_.steps;
    for (RankPair& pair : pairs_) find_changes(pair);
  }

  JobComparison compare() const {
    JobComparison result;
    Report& report = result.report;
    const std::optional<Cause> largest = largest_change();
    const size_t shown = largest ? most_changed_in(*largest) : 0;
    result.base_trace = base_.job.ranks[pairs_[shown].base].source().path;
    result.comparison_trace = other_.job.ranks[pairs_[shown].comparison].source().path;

    report.findings = {largest ? sentence_on(*largest) : "No rank has changed by much.",
                       step_times(), communication_times(),
                       fmt::format("The other reports compare rank {}.",
                                   other_.job.rank_of(pairs_[shown].comparison))};
    report.facts = {{"rank", static_cast<double>(other_.job.rank_of(pairs_[shown].comparison))},
                    {"cause", largest ? std::string(key_of(largest->kind)) : Cell()}};
    report.tables = {change_table(), rank_table()};
    add_warnings(report);
    if (before_.total() > 0) result.slowdown = 100 * (after_.total() / before_.total() - 1);
    result.is_whole = is_whole(base_.job) && is_whole(other_.job);
    return result;
  }

 private:
  /// Waiting is never a cause: it follows from what another rank does.
  void find_changes(RankPair& pair) const {
    const Usage before = base_.mean_usage_of(pair.base);
    const Usage after = other_.mean_usage_of(pair.comparison);
    pair.changes = explain_excess(after, before, symbols_);
    for (Cause& gain : explain_excess(before, after, symbols_)) {
      gain.cost = -gain.cost;
      if (gain.ratio > 0) gain.ratio = 1 / gain.ratio;
      pair.changes.push_back(std::move(gain));
    }
    pair.changes.push_back(
        {CauseKind::kTransfer, other_.mean_step_of(pair.comparison)[Phase::kTransfer] -
                                   base_.mean_step_of(pair.base)[Phase::kTransfer]});
    std::erase_if(pair.changes, [&](const Cause& each) {
      return std::abs(each.cost) <= kLeastShareOfRun / 5 * before_.total();
    });
    for (Cause& each : pair.changes) each.traces = {pair.comparison};
  }

  std::vector<Cause> all_changes() const {
    std::vector<Cause> all;
    for (const RankPair& pair : pairs_)
      all.insert(all.end(), pair.changes.begin(), pair.changes.end());
    return all;
  }

  /// A rank that had time to spare may change a lot, and the step not at all.
  void keep_critical_ranks(std::vector<Cause>& changes, double change) const {
    const Run& faster = change > 0 ? base_ : other_;
    double busiest = 0;
    for (size_t trace = 0; trace < faster.phases.size(); ++trace) {
      busiest = std::max(busiest, faster.mean_step_of(trace).busy());
    }
    const auto has_slack = [&](const Cause& cause) {
      const RankPair& pair =
          *std::ranges::find(pairs_, cause.traces.front(), &RankPair::comparison);
      const PhaseTimes slower =
          change > 0 ? other_.mean_step_of(pair.comparison) : base_.mean_step_of(pair.base);
      return cause.kind != CauseKind::kTransfer && slower.busy() < busiest + std::abs(change) / 4;
    };
    if (!std::ranges::all_of(changes, has_slack)) std::erase_if(changes, has_slack);
  }

  /// Of the gains if a step has become faster, and otherwise of the losses.
  std::optional<Cause> largest_change() const {
    const double least = kLeastShareOfRun * before_.total();
    const double change = after_.total() - before_.total();
    std::vector<Cause> changes = all_changes();
    std::erase_if(changes,
                  [&](const Cause& each) { return (each.cost < 0) != (change <= -least); });
    if (std::abs(change) >= least) keep_critical_ranks(changes, change);
    changes = join_alike(std::move(changes));
    auto link = std::abs(change) >= least ? change_of_link(change) : std::nullopt;
    if (link && (changes.empty() || changes.front().kind == CauseKind::kTransfer ||
                 std::abs(link->cost) > std::abs(changes.front().cost))) {
      return link;
    }
    // Ranks trade some time among their activities in any two runs.
    if (changes.empty() ||
        (std::abs(change) < least && std::abs(changes.front().cost) < 3 * least)) {
      return std::nullopt;
    }
    return changes.front();
  }

  /// A slow link that explains most of the change.
  std::optional<Cause> change_of_link(double change) const {
    const auto slow_link_of = [&](const Run& run) {
      return find_slow_link(links_of(run.job), run.job, symbols_);
    };
    const Run& slower = change > 0 ? other_ : base_;
    const Run& faster = change > 0 ? base_ : other_;
    std::optional<Cause> link = slow_link_of(slower);
    if (!link) return std::nullopt;
    const std::optional<Cause> before = slow_link_of(faster);
    const double cost = link->cost / slower.steps - (before ? before->cost / faster.steps : 0);
    const auto pair = std::ranges::find(pairs_, link->traces.front(),
                                        change > 0 ? &RankPair::comparison : &RankPair::base);
    if (cost < std::abs(change) / 2 || pair == pairs_.end()) return std::nullopt;
    link->cost = std::copysign(std::min(cost, std::abs(change)), change);
    link->traces = {pair->comparison};
    return link;
  }

  size_t most_changed_in(const Cause& cause) const {
    return std::ranges::find(pairs_, cause.traces.front(), &RankPair::comparison) - pairs_.begin();
  }

  bool is_whole(const Job& job) const {
    return job.ranks.size() == pairs_.size() &&
           std::ranges::none_of(job.ranks, [](const RankTrace& each) {
             return std::ranges::any_of(each.sources, &TraceSource::is_cut_short);
           });
  }

  std::string per_step(double time) const {
    return format_time(microseconds(time)) + (has_steps_ ? " a step" : "");
  }

  std::string sentence_on(const Cause& cause) const {
    const bool are_all = cause.traces.size() == other_.job.ranks.size();
    return fmt::format("{} changed{}: {} {} on {}.",
                       capitalized(name_ranks(cause.traces, other_.job)), are_all ? "" : " most",
                       per_step(std::abs(cause.cost)), cause.cost > 0 ? "more" : "less",
                       describe(cause, other_.job));
  }

  static std::string from_to(double before, double after) {
    return fmt::format("from {} to {}", format_time(microseconds(before)),
                       format_time(microseconds(after)));
  }

  std::string step_times() const {
    return fmt::format("{} went {}.", has_steps_ ? "A step" : "The run",
                       from_to(before_.total(), after_.total()));
  }

  std::string communication_times() const {
    return fmt::format("The mean rank's waiting went {}, and its transfers {}.",
                       from_to(before_[Phase::kWaiting], after_[Phase::kWaiting]),
                       from_to(before_[Phase::kTransfer], after_[Phase::kTransfer]));
  }

  Table change_table() const {
    Table table{"changes", "Changes by rank"};
    table.columns = {{"rank", "rank", Unit::kCount},
                     {"cause", "kind"},
                     {"name", "name"},
                     {"text", "what changed"},
                     {"difference_us", "difference", Unit::kMicroseconds}};
    table.charted = "difference_us";
    std::vector<Cause> changes = all_changes();
    std::ranges::sort(changes, {}, [](const Cause& each) {
      return std::tuple(-each.cost, each.traces.front(), each.kind);
    });
    std::vector<Row> rows;
    std::vector<double> weights;
    for (const Cause& each : changes) {
      rows.push_back({static_cast<double>(other_.job.rank_of(each.traces.front())),
                      std::string(key_of(each.kind)), each.name, describe(each, other_.job),
                      microseconds(each.cost)});
      weights.push_back(std::abs(each.cost));
    }
    table.set_rows(std::move(rows));
    table.weight = [weights = std::move(weights)](size_t row) { return weights[row]; };
    return table;
  }

  Table rank_table() const {
    Table table{"ranks", "Ranks"};
    table.columns = {{"rank", "rank", Unit::kCount}};
    for (const Side side : {Side::kBase, Side::kComparison})
      add_phase_columns(other_.job, side, table);
    table.columns.push_back({"difference_us", "busier by", Unit::kMicroseconds});
    table.charted = "difference_us";
    std::vector<Row> rows;
    for (const RankPair& pair : pairs_) {
      const PhaseTimes before = base_.mean_step_of(pair.base);
      const PhaseTimes after = other_.mean_step_of(pair.comparison);
      Row& row = rows.emplace_back(Row{static_cast<double>(other_.job.rank_of(pair.comparison))});
      add_phase_cells(before, row);
      add_phase_cells(after, row);
      row.emplace_back(microseconds(after.busy() - before.busy()));
    }
    std::ranges::sort(rows, {}, [](const Row& row) {
      return std::pair(-std::get<double>(row.back()), std::get<double>(row.front()));
    });
    table.set_rows(std::move(rows));
    return table;
  }

  void add_warnings(Report& report) const {
    for (const auto& [role, job] : {std::pair{"base", &base_.job}, {"comparison", &other_.job}}) {
      for (const std::string& warning : job->warnings) {
        add_warning(report, fmt::format("in the {}, {}", role, warning));
      }
      if (job->ranks.size() > pairs_.size()) {
        add_warning(report, fmt::format("{} ranks of the {} have no counterpart",
                                        job->ranks.size() - pairs_.size(), role));
      }
      for (const RankTrace& trace : job->ranks) {
        for (const TraceSource& source : trace.sources) add_warnings_of(source, report);
      }
    }
    if (base_.job.has_operators() != other_.job.has_operators()) {
      add_warning(report, "only one of the two runs shows operators, so no cause can be trusted");
    }
  }

  const SymbolTable& symbols_;
  Run base_;
  Run other_;
  std::vector<RankPair> pairs_;
  bool has_steps_;
  PhaseTimes before_;
  PhaseTimes after_;
};

}  // namespace

JobComparison compare_jobs(ComparedJob base, ComparedJob comparison, SymbolTable& symbols) {
  return JobComparer(std::move(base), std::move(comparison), symbols).compare();
}

}  // namespace xfer::impl::profile
