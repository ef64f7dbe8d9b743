#include "profile/analysis/stragglers.h"

#include <cmath>
#include <utility>

#include "profile/analysis/attribution.h"
#include "profile/job/median.h"

namespace xfer::impl::profile {
namespace {

/// Some rank is always the busiest, if only by chance. A rank's excess must be so many times what
/// the scatter of the others would add up to. A small one must be twice that, and for a marked
/// cause half will do.
constexpr double kLeastSignificance = 4;
/// A cause that costs less of the run is small. One that moves between ranks must be marked, and
/// must not be small.
constexpr double kSmallShare = 0.1;
constexpr size_t kLeastStepsForMajority = 5;

/// Whether the activity takes so much longer than usual that sharing a core cannot explain it.
bool is_marked(const Cause& cause, double run) {
  return cause.cost >= kSmallShare * run && cause.cost >= 20 * cause.usual_time;
}

/// Visits each rank's span between two places in the program: ends of steps, and sync points.
void for_each_round(const Job& job, const std::function<void(const std::vector<Span>&)>& visit) {
  const size_t ranks = job.ranks.size();
  std::vector<std::span<const Nanos>> points(ranks);
  std::vector<Span> spans(ranks);
  for (size_t step = 0; step < job.steps(); ++step) {
    for (size_t trace = 0; trace < ranks; ++trace) {
      const std::vector<Nanos>& all = job.ranks[trace].sync_points;
      const Span span = job.ranks[trace].steps[step];
      const auto first = std::ranges::upper_bound(all, span.begin);
      points[trace] = {first, std::lower_bound(first, all.end(), span.end)};
      spans[trace].end = span.begin;
    }
    const auto [fewest, most] = std::ranges::minmax(points, {}, &std::span<const Nanos>::size);
    const size_t cuts = fewest.size() == most.size() ? most.size() : 0;
    for (size_t round = 0; round <= cuts; ++round) {
      for (size_t trace = 0; trace < ranks; ++trace) {
        spans[trace] = {spans[trace].end,
                        round < cuts ? points[trace][round] : job.ranks[trace].steps.ends[step]};
      }
      visit(spans);
    }
  }
}

std::vector<PhaseTimes> phases_in(const std::vector<Span>& spans, const Job& job,
                                  const SymbolTable& symbols) {
  std::vector<PhaseTimes> ranks;
  ranks.reserve(spans.size());
  for (size_t trace = 0; trace < spans.size(); ++trace) {
    ranks.push_back(phases_of(job.ranks[trace], spans[trace], symbols));
  }
  return ranks;
}

/// How a rank's busy time differs from the median rank's, round by round.
struct Scatter {
  double rounds = 0;
  double sum = 0;
  double squares = 0;
  double largest = 0;

  /// The variance of `sum`. A rank that is slow in every round does not add to it.
  double variance() const {
    return rounds > 1 ? std::max(squares - sum * sum / rounds, 0.0) * rounds / (rounds - 1) : 0;
  }
};

std::vector<Scatter> scatter_of(const Job& job, const SymbolTable& symbols) {
  std::vector<Scatter> scatter(job.ranks.size());
  for_each_round(job, [&](const std::vector<Span>& spans) {
    const std::vector<PhaseTimes> ranks = phases_in(spans, job, symbols);
    const double usual = ranks[BusiestRank(ranks, job).usual].busy();
    for (size_t trace = 0; trace < ranks.size(); ++trace) {
      const double excess = ranks[trace].busy() - usual;
      Scatter& own = scatter[trace];
      own = {own.rounds + 1, own.sum + excess, own.squares + excess * excess,
             std::max(own.largest, excess)};
    }
  });
  return scatter;
}

class StragglerFinder {
 public:
  StragglerFinder(const Job& job, const SymbolTable& symbols)
      : job_(job),
        symbols_(symbols),
        scatter_(scatter_of(job, symbols)),
        stands_out_(job.ranks.size()) {
    const Window whole = window_of(std::nullopt, Reference::kMedian);
    run_ = mean_of(whole.ranks).total();
    longest_wait_ = whole.longest_wait;
  }

  std::vector<Cause> find() && {
    if (longest_wait_ == 0 || job_.ranks.size() < 2) return {};
    add_constant_causes(Reference::kMedian);
    add_moving_causes();
    // If most ranks are slow, so is the median rank.
    if (causes_.empty() && job_.steps() >= kLeastStepsForMajority)
      add_constant_causes(Reference::kLeastBusy);
    return std::move(causes_);
  }

 private:
  /// The ranks' times over the run, or over the part of it for which one rank was in the job.
  struct Window {
    std::optional<Span> part;
    std::vector<PhaseTimes> ranks;
    size_t usual;
    double longest_wait = 0;  ///< A rank costs only what another has waited for it.
  };

  enum class Reference : uint8_t { kMedian, kLeastBusy };

  Window window_of(std::optional<Span> part, Reference reference) const {
    Window window{part, phases_by_rank(job_, symbols_,
                                       [&](const Steps& steps) { return span_in(part, steps); })};
    const BusiestRank busiest(window.ranks, job_);
    window.usual = reference == Reference::kMedian ? busiest.usual : busiest.least;
    for (const PhaseTimes& each : window.ranks) {
      window.longest_wait = std::max(window.longest_wait, each[Phase::kWaiting]);
    }
    return window;
  }

  static Span span_in(std::optional<Span> part, const Steps& steps) {
    const Span own = steps.whole();
    return part ? Span{std::max(part->begin, own.begin), std::min(part->end, own.end)} : own;
  }

  void add_constant_causes(Reference reference) {
    const Window whole = window_of(std::nullopt, reference);
    double variances = 0;
    for (const Scatter& each : scatter_) variances += each.variance();
    for (size_t trace = 0; trace < job_.ranks.size(); ++trace) {
      const double others = std::max(variances - scatter_[trace].variance(), 0.0);
      double noise = std::sqrt(others / static_cast<double>(job_.ranks.size() - 1));
      // The least busy rank is itself an extreme.
      if (reference == Reference::kLeastBusy) noise *= 2;
      const Span own = job_.ranks[trace].steps.whole();
      if (job_.step_source == StepSource::kNone && own.length() < 0.9 * run_) {
        add_causes_of(trace, window_of(own, reference), noise);
      } else {
        add_causes_of(trace, whole, noise);
      }
    }
  }

  void add_causes_of(size_t trace, const Window& window, double noise) {
    const PhaseTimes& own = window.ranks[trace];
    const double excess = std::min(own.busy() - window.ranks[window.usual].busy(),
                                   window.longest_wait - own[Phase::kWaiting]);
    if (!is_worth_reporting(excess, scatter_[trace].largest, run_)) return;
    const auto usage = [&](size_t each) {
      return usage_of(job_.ranks[each], span_in(window.part, job_.ranks[each].steps));
    };
    std::vector<Cause> causes = explain_excess(usage(trace), usage(window.usual), symbols_);
    if (causes.empty()) return;
    double significance = kLeastSignificance * (excess < kSmallShare * run_ ? 2 : 1);
    if (is_marked(causes.front(), run_)) significance = kLeastSignificance / 2;
    if (excess < significance * noise) return;
    for (Cause& cause : causes) {
      cause.cost = std::min(cause.cost, excess);
      if (stands_out_[trace] && cause.cost < std::max(kLeastShareOfRun * run_, excess / 5)) break;
      cause.traces = {trace};
      causes_.push_back(std::move(cause));
      stands_out_[trace] = true;
    }
  }

  /// For each cause, what it cost in the rounds in which the busiest rank had it, and those ranks.
  std::map<std::pair<CauseKind, std::string>, Cause> causes_of_other_ranks() const {
    std::map<std::pair<CauseKind, std::string>, Cause> sums;
    for_each_round(job_, [&](const std::vector<Span>& spans) {
      const BusiestRank busiest(phases_in(spans, job_, symbols_), job_);
      if (busiest.delay == 0 || stands_out_[busiest.trace]) return;
      const auto usage = [&](size_t trace) { return usage_of(job_.ranks[trace], spans[trace]); };
      const std::vector<Cause> causes =
          explain_excess(usage(busiest.trace), usage(busiest.usual), symbols_);
      if (causes.empty()) return;
      const Cause& cause = causes.front();
      const double cost = std::min(cause.cost, busiest.delay);
      Cause& sum = sums.try_emplace({cause.kind, cause.name}, Cause{cause.kind, 0, cause.name})
                       .first->second;
      sum.ratio += (cause.ratio - sum.ratio) * cost / (sum.cost + cost);
      sum.cost += cost;
      sum.usual_time += cause.usual_time;
      if (std::ranges::count(sum.traces, busiest.trace) == 0) sum.traces.push_back(busiest.trace);
    });
    return sums;
  }

  void add_moving_causes() {
    std::vector<Cause> moving;
    for (auto& [key, cause] : causes_of_other_ranks()) {
      if (std::exchange(cause.traces, {}).size() < 2 || !is_marked(cause, run_)) continue;
      // A rank may stand out only because chance gave it more than its share of this cause.
      const double of_others = cause.cost;
      std::erase_if(causes_, [&](const Cause& own) {
        const bool is_part = own.is_like(cause) && own.cost < 3 * of_others;
        if (is_part) cause.cost += own.cost;
        return is_part;
      });
      // Each rank waits in the rounds in which it is not the one, which may be only half of them.
      cause.cost = std::min(cause.cost, 2 * longest_wait_);
      moving.push_back(std::move(cause));
    }
    causes_.insert(causes_.end(), moving.begin(), moving.end());
  }

  const Job& job_;
  const SymbolTable& symbols_;
  std::vector<Scatter> scatter_;
  double run_ = 0;
  double longest_wait_ = 0;
  std::vector<bool> stands_out_;
  std::vector<Cause> causes_;
};

}  // namespace

BusiestRank::BusiestRank(const std::vector<PhaseTimes>& ranks, const Job& job) {
  const auto run_of = [](const RankTrace& each) { return each.steps.whole().length(); };
  const double longest = run_of(*std::ranges::max_element(job.ranks, {}, run_of));
  // A rank that has left or joined on the way is no measure for the others.
  std::vector<std::pair<double, size_t>> present;
  for (size_t each = 0; each < ranks.size(); ++each) {
    if (run_of(job.ranks[each]) >= longest / 2) present.emplace_back(ranks[each].busy(), each);
  }
  trace = std::ranges::max(present).second;
  least = std::ranges::min(present).second;
  usual = median(std::move(present)).second;
  delay = ranks[trace].busy() - ranks[usual].busy();
}

std::vector<Cause> find_stragglers(const Job& job, const SymbolTable& symbols) {
  return StragglerFinder(job, symbols).find();
}

}  // namespace xfer::impl::profile
