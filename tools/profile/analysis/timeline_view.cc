#include "profile/analysis/timeline_view.h"

#include <cmath>

#include "profile/analysis/time_tables.h"
#include "profile/model/unicode.h"

namespace xfer::impl::profile {
namespace {

// For all ranks together. A run takes about 8 bytes of a page, and a cell of the map about 40.
constexpr size_t kMostRuns = 1'000'000;
constexpr size_t kMostCells = 65'536;
constexpr size_t kMostColumns = 256;
constexpr size_t kMostLabels = 4096;
constexpr size_t kLongestLabel = 100;
/// The whole run has at most this many ticks.
constexpr double kTicks = 1e8;

class ViewBuilder {
 public:
  ViewBuilder(const Job& job, const SymbolTable& symbols) : job_(job), symbols_(symbols) {
    for (const RankTrace& trace : job.ranks) whole_.cover(trace.steps.whole());
    view_.tick = std::max(1.0, whole_.length() / kTicks);
    for (const PhaseName& phase : phase_names(job.has_operators())) {
      view_.labels.push_back({phase.title, view_.phases.size()});
      view_.phases.emplace_back(phase.title);
    }
    const size_t columns = std::clamp<size_t>(kMostCells / job.ranks.size(), 1, kMostColumns);
    steps_per_column_ = (job.steps() + columns - 1) / columns;
  }

  TimelineView build() && {
    for (size_t first = 0; first < job_.steps(); first += steps_per_column_) {
      const int64_t from = job_.step_number(first);
      const int64_t to = job_.step_number(last_in_column(first));
      view_.columns.push_back(from == to ? fmt::format("step {}", from)
                                         : fmt::format("steps {}-{}", from, to));
    }
    if (job_.step_source == StepSource::kNone) view_.columns = {"the whole run"};
    for (size_t trace = 0; trace < job_.ranks.size(); ++trace) {
      TimelineView::RankRow& row = view_.ranks.emplace_back();
      row.name = fmt::format("rank {}", job_.rank_of(trace));
      add_runs(job_.ranks[trace], row);
      add_cells(job_.ranks[trace], row);
    }
    return std::move(view_);
  }

 private:
  /// Short activities that are drawn as one, under the longest of the phase that takes most time.
  struct Merged {
    Nanos begin = 0;
    PhaseTimes phases;
    std::array<std::pair<double, ActivityId>, kPhases> longest{};

    ActivityId activity() const {
      return longest[std::ranges::max_element(phases.times) - phases.times.begin()].second;
    }
  };

  size_t last_in_column(size_t first) const {
    return std::min(first + steps_per_column_, job_.steps()) - 1;
  }
  int64_t ticks(double time) const { return std::llround(time / view_.tick); }
  int64_t tick_at(Nanos time) const { return ticks(static_cast<double>(time - whole_.begin)); }

  int64_t label_of(ActivityId id) {
    const Activity& activity = symbols_.activities[id];
    const auto phase = static_cast<size_t>(activity.phase);
    const auto [known, is_new] = labels_.try_emplace(id, phase);
    if (is_new && activity.name != 0 && view_.labels.size() < kMostLabels) {
      std::string text = shortened(symbols_.names[activity.name], kLongestLabel);
      if (activity.phase != Phase::kOperator) {
        text = fmt::format("{}, in {}", view_.phases[phase], text);
      } else if (activity.within != activity.name) {
        text += ", in " + shortened(symbols_.names[activity.within], kLongestLabel);
      }
      known->second = std::ssize(view_.labels);
      view_.labels.push_back({std::move(text), phase});
    }
    return known->second;
  }

  void add_runs(const RankTrace& trace, TimelineView::RankRow& row) {
    const Span run = trace.steps.whole();
    const size_t most = std::max<size_t>(kMostRuns / job_.ranks.size(), 2);
    size_t count = 0;
    trace.timeline.for_each(run, [&](Span, ActivityId) { ++count; });
    const double shortest = count > most ? 2 * run.length() / static_cast<double>(most) : 0;
    view_.resolution = std::max(view_.resolution, shortest);

    row.start = tick_at(run.begin);
    Merged merged{run.begin};
    const auto draw_until = [&](Nanos end) {
      if (const int64_t length = tick_at(end) - tick_at(merged.begin); length > 0) {
        row.runs.insert(row.runs.end(), {length, label_of(merged.activity())});
      }
      merged = {end};
    };
    trace.timeline.for_each(run, [&](Span span, ActivityId id) {
      if (span.length() >= shortest) draw_until(span.begin);
      const auto phase = static_cast<size_t>(symbols_.activities[id].phase);
      merged.phases.times[phase] += span.length();
      merged.longest[phase] = std::max(merged.longest[phase], {span.length(), id});
      if (Span{merged.begin, span.end}.length() >= shortest) draw_until(span.end);
    });
    draw_until(run.end);
  }

  void add_cells(const RankTrace& trace, TimelineView::RankRow& row) const {
    for (size_t first = 0; first < job_.steps(); first += steps_per_column_) {
      const size_t last = last_in_column(first);
      const Span span{trace.steps[first].begin, trace.steps[last].end};
      row.column_ends.push_back(tick_at(span.end));
      const PhaseTimes mean =
          phases_of(trace, span, symbols_) / static_cast<double>(last - first + 1);
      for (const double time : mean.times) row.cells.push_back(ticks(time));
    }
  }

  const Job& job_;
  const SymbolTable& symbols_;
  Span whole_ = Span::none();
  size_t steps_per_column_;
  std::unordered_map<ActivityId, int64_t> labels_;
  TimelineView view_;
};

}  // namespace

TimelineView view_of(const Job& job, const SymbolTable& symbols) {
  return ViewBuilder(job, symbols).build();
}

}  // namespace xfer::impl::profile
