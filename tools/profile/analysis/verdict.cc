#include "profile/analysis/verdict.h"

#include <fmt/ranges.h>

#include <cmath>

#include "core/text.h"
#include "profile/analysis/stragglers.h"
#include "profile/analysis/time_tables.h"

namespace xfer::impl::profile {
namespace {

constexpr size_t kMostCausesTold = 5;
/// A phase that takes this share of every rank's time is worth a sentence.
constexpr double kLargeShare = 0.25;

class Verdict {
 public:
  Verdict(const Arrivals& arrivals, const Job& job, const SymbolTable& symbols)
      : arrivals_(arrivals),
        job_(job),
        symbols_(symbols),
        ranks_(phases_by_rank(job, symbols, &Steps::whole)),
        mean_(mean_of(ranks_)),
        steps_(static_cast<double>(job.steps())) {}

  void add_facts(const std::vector<Cause>& causes, Report& report) const {
    const auto late = std::ranges::find_if(causes, [](const Cause& cause) {
      return cause.kind != CauseKind::kLink && !cause.traces.empty();
    });
    report.facts = {
        {"straggler", late == causes.end() ? Cell() : first_rank_of(*late)},
        {"waiting_share", quotient(mean_[Phase::kWaiting], knows_waiting() ? mean_.total() : 0)},
        {"run_us", microseconds(mean_.total())},
        {"step_us", microseconds(mean_.total() / steps_)}};
  }

  void add_findings(const std::vector<Cause>& causes, std::vector<std::string>& findings) const {
    findings.push_back(headline());
    for (const Cause& cause : std::span(causes).first(std::min(causes.size(), kMostCausesTold))) {
      findings.push_back(sentence_on(cause));
    }
    if (causes.size() > kMostCausesTold) {
      findings.push_back(fmt::format("The page and the JSON have {} smaller causes.",
                                     causes.size() - kMostCausesTold));
    }
    if (shows_only_launches()) {
      findings.emplace_back(
          "These traces show only when xfer's calls were queued on the device. Run with XFER_TRACE "
          "in the same folder.");
    } else if (!knows_waiting()) {
      findings.emplace_back(
          "No collective is in two traces, so nothing tells who is late, or waiting from "
          "transfer.");
    } else if (job_.lacks_ranks && causes.empty()) {
      findings.emplace_back(
          "No rank that has a trace stands out. Waiting for the others counts as transfer.");
    } else if (causes.empty()) {
      findings.emplace_back("No rank stands out.");
    }
    add_common_costs(causes, findings);
    findings.push_back(time_of_mean_rank());
    if (!job_.step_traffic.empty()) findings.push_back(traffic());
    if (const double wait = arrivals_.pairwise_wait(); wait > 0) {
      findings.push_back(fmt::format("Sends and receives waited {}, summed over all ranks.",
                                     format_time(microseconds(wait))));
    }
    add_advice(causes, findings);
  }

  Table table_of(const std::vector<Cause>& causes) const {
    Table table{"causes", "Causes"};
    table.columns = {{"cause", "kind"},
                     {"rank", "rank", Unit::kCount},
                     {"ranks", "ranks"},
                     {"name", "name"},
                     {"cost_us", "cost in a step", Unit::kMicroseconds},
                     {"share", "share of the run", Unit::kShare},
                     {"text", "finding"}};
    std::vector<Row> rows;
    rows.reserve(causes.size());
    for (const Cause& cause : causes) {
      rows.push_back({std::string(key_of(cause.kind)), first_rank_of(cause),
                      fmt::format("{}", fmt::join(ranks_of(cause.traces, job_), ",")), cause.name,
                      microseconds(cause.cost / steps_), quotient(cause.cost, mean_.total()),
                      sentence_on(cause)});
    }
    table.set_rows(std::move(rows));
    return table;
  }

 private:
  Cell first_rank_of(const Cause& cause) const {
    return cause.traces.empty() ? Cell() : static_cast<double>(job_.rank_of(cause.traces.front()));
  }
  std::string percent_of_run(double time) const {
    return fmt::format("{:.0f}%", 100 * time / std::max(mean_.total(), 1.0));
  }
  bool shows_only_launches() const {
    return std::ranges::any_of(job_.ranks, &RankTrace::shows_only_launches);
  }
  bool knows_waiting() const {
    if (shows_only_launches()) return false;
    return arrivals_.matched_calls() > 0 || (job_.ranks.size() > 1 && mean_[Phase::kWaiting] > 0);
  }
  bool has_steps() const { return job_.step_source != StepSource::kNone; }
  std::string per_step(double time) const {
    return format_time(microseconds(time / steps_)) + (has_steps() ? " a step" : "");
  }

  std::string headline() const {
    const std::string length = format_time(microseconds(mean_.total() / steps_));
    const std::string run = has_steps() ? fmt::format("in {} step{} of {}", job_.steps(),
                                                      job_.steps() > 1 ? "s" : "", length)
                                        : "in a run of " + length;
    if (!knows_waiting())
      return fmt::format("It is not known how much was lost to waiting {}.", run);
    return fmt::format("{}{} of the run was lost to waiting: {}, {}.",
                       job_.lacks_ranks ? "At least " : "", percent_of_run(mean_[Phase::kWaiting]),
                       per_step(mean_[Phase::kWaiting]), run);
  }

  std::string sentence_on(const Cause& cause) const {
    const std::string cost =
        fmt::format("{}, {} of the run", per_step(cause.cost), percent_of_run(cause.cost));
    const std::string what = describe(cause, job_);
    if (cause.kind == CauseKind::kLink) return fmt::format("{} costs {}.", capitalized(what), cost);
    if (cause.traces.empty()) {
      return fmt::format("A different rank is late each time, because of {}. That costs {}.", what,
                         cost);
    }
    std::string text = fmt::format("{} {} late because of {}. That costs {}.",
                                   capitalized(name_ranks(cause.traces, job_)),
                                   cause.traces.size() > 1 ? "are" : "is", what, cost);
    if (has_steps()) text += when_of(cause);
    if (const Arrivals::Lateness& late = arrivals_.of(cause.traces.front());
        cause.traces.size() == 1 && 2 * late.times_last >= std::max(late.calls, 1.0)) {
      text += fmt::format(" It came last in {} of {} calls.", late.times_last, late.calls);
    }
    return text;
  }

  /// Empty if the rank is late in most steps.
  std::string when_of(const Cause& cause) const {
    const RankTrace& trace = job_.ranks[cause.traces.front()];
    const RankTrace& usual = job_.ranks[BusiestRank(ranks_, job_).usual];
    std::vector<double> excess(job_.steps());
    for (size_t step = 0; step < excess.size(); ++step) {
      excess[step] = phases_of(trace, trace.steps[step], symbols_).busy() -
                     phases_of(usual, usual.steps[step], symbols_).busy();
    }
    // The steps that make up most of the cost, whatever the noise in the others.
    double sum = 0;
    double squares = 0;
    for (const double each : excess) {
      sum += std::max(each, 0.0);
      squares += each * std::max(each, 0.0);
    }
    const auto is_late = [&](double each) { return 2 * each * sum > squares; };
    const auto count = static_cast<size_t>(std::ranges::count_if(excess, is_late));
    if (count == 0 || 5 * count > 3 * excess.size()) return "";
    const int64_t first = job_.step_number(std::ranges::find_if(excess, is_late) - excess.begin());
    return count == 1 ? fmt::format(" It happens once, in step {}.", first)
                      : fmt::format(" It happens in {} steps, first in step {}.", count, first);
  }

  /// What slows all ranks alike makes none of them wait.
  void add_common_costs(const std::vector<Cause>& causes,
                        std::vector<std::string>& findings) const {
    const bool tells_transfer =
        knows_waiting() && std::ranges::count(causes, CauseKind::kLink, &Cause::kind) == 0;
    for (const auto& [phase, what] : {std::pair{Phase::kDataLoader, "the data loader"},
                                      {Phase::kGarbageCollection, "garbage collection"},
                                      {Phase::kTransfer, "transfers"}}) {
      const double least = std::ranges::min(
          ranks_, {}, [phase](const PhaseTimes& each) { return each[phase]; })[phase];
      if (least <= kLargeShare * mean_.total() || (phase == Phase::kTransfer && !tells_transfer))
        continue;
      findings.push_back(fmt::format("Every rank spends at least {}, {} of the run, on {}.",
                                     per_step(least), percent_of_run(least), what));
    }
  }

  std::string time_of_mean_rank() const {
    std::vector<std::string> parts;
    for (size_t phase = 0; const PhaseName& name : phase_names(job_.has_operators())) {
      const double time = mean_.times[phase++];
      if (time > 0) parts.push_back(fmt::format("{} {}", name.title, percent_of_run(time)));
    }
    return fmt::format("The mean rank's time: {}.",
                       parts.empty() ? "none" : fmt::format("{}", fmt::join(parts, ", ")));
  }

  std::string traffic() const {
    Traffic sum;
    for (const Traffic& step : job_.step_traffic) sum += step;
    const auto size = [&](double bytes) {
      return format_size(static_cast<uint64_t>(std::min(bytes / steps_, 1e18)));
    };
    return fmt::format("The ranks together sent {}{}{}.", size(sum.sent),
                       has_steps() ? " a step" : "",
                       sum.remote > 0 ? ", " + size(sum.remote) + " of it between hosts" : "");
  }

  /// What the traces cannot tell, and which would.
  void add_advice(const std::vector<Cause>& causes, std::vector<std::string>& findings) const {
    const auto has = [&](CauseKind kind) {
      return std::ranges::count(causes, kind, &Cause::kind) > 0;
    };
    const auto any_rank = [&](const auto& test) { return std::ranges::any_of(job_.ranks, test); };
    if (!job_.has_operators() && any_rank(&RankTrace::has_posted_calls)) {
      findings.emplace_back(
          "Calls ran in the background, so the ranks may have worked while they waited, and the "
          "costs are upper bounds. PyTorch's traces of all ranks would tell.");
    } else if (!job_.has_operators() && has(CauseKind::kOutside)) {
      findings.emplace_back("PyTorch's traces of all ranks would tell what took that time.");
    }
    if (has(CauseKind::kAllOperators) &&
        !any_rank([](const RankTrace& each) { return !each.work.empty(); })) {
      findings.emplace_back(
          "Profile with record_shapes=True to tell a larger batch from a slower processor.");
    }
    if (const size_t guesses = arrivals_.calls_aligned_on_ends(); guesses > 0) {
      findings.push_back(fmt::format(
          "The ranks share no clock in {} of {} calls, where all are taken to have ended at once.",
          guesses, arrivals_.matched_calls()));
    }
  }

  const Arrivals& arrivals_;
  const Job& job_;
  const SymbolTable& symbols_;
  std::vector<PhaseTimes> ranks_;
  PhaseTimes mean_;
  double steps_;
};

}  // namespace

void add_verdict(const std::vector<Cause>& causes, const Arrivals& arrivals, const Job& job,
                 const SymbolTable& symbols, Report& report) {
  const Verdict verdict(arrivals, job, symbols);
  verdict.add_facts(causes, report);
  verdict.add_findings(causes, report.findings);
  report.tables.push_back(verdict.table_of(causes));
}

}  // namespace xfer::impl::profile
