#include "profile/analysis/time_tables.h"

#include <cmath>
#include <numeric>

#include "profile/analysis/attribution.h"
#include "profile/analysis/stragglers.h"
#include "profile/analysis/traffic_cells.h"

namespace xfer::impl::profile {
namespace {

ExpertLoad load_in_steps(const RankTrace& trace) {
  ExpertLoad sum;
  for (const auto& [time, load] : trace.dispatches) {
    if (!trace.steps.whole().holds(time)) continue;
    sum = {sum.tokens + load.tokens, sum.rows + load.rows, sum.missing + load.missing};
  }
  return sum;
}

Cell cause_in_step(const BusiestRank& busiest, size_t step, const Job& job,
                   const SymbolTable& symbols) {
  const auto usage = [&](size_t trace) {
    return usage_of(job.ranks[trace], job.ranks[trace].steps[step]);
  };
  const std::vector<Cause> causes =
      explain_excess(usage(busiest.trace), usage(busiest.usual), symbols);
  return causes.empty() ? Cell() : describe(causes.front(), job);
}

}  // namespace

std::array<PhaseName, kPhases> phase_names(bool has_operators) {
  return {{{"operators_us", "operators"},
           {"data_loader_us", "data loader"},
           {"garbage_collection_us", "garbage collection"},
           {"outside_us", has_operators ? "outside operators" : "outside communication"},
           {"waiting_us", "waiting"},
           {"transfer_us", "transfer"}}};
}

void add_phase_columns(const Job& job, Side side, Table& table) {
  table.columns.push_back({"step_us", "length", Unit::kMicroseconds, side});
  for (const auto& [key, title] : phase_names(job.has_operators())) {
    table.columns.push_back({key, title, Unit::kMicroseconds, side});
  }
}

void add_phase_cells(const PhaseTimes& phases, Row& row) {
  row.emplace_back(microseconds(phases.total()));
  for (const double time : phases.times) row.emplace_back(microseconds(time));
}

Table breakdown_table(const Job& job, const SymbolTable& symbols) {
  Table table{"breakdown", "Time by rank"};
  table.columns = {{"rank", "rank", Unit::kCount}, {"host", "host"}};
  add_phase_columns(job, Side::kNeither, table);
  table.columns.push_back({"excess_us", "busier by", Unit::kMicroseconds});
  add_traffic_columns(table);
  table.columns.insert(table.columns.end(), {{"tokens", "tokens", Unit::kCount},
                                             {"rows", "experts' rows", Unit::kCount},
                                             {"missing", "missing", Unit::kCount}});
  table.charted = "excess_us";

  const std::vector<PhaseTimes> totals = phases_by_rank(job, symbols, &Steps::whole);
  const double usual = totals[BusiestRank(totals, job).usual].busy();
  const auto steps = static_cast<double>(job.steps());
  const bool has_experts = std::ranges::any_of(
      job.ranks, [](const RankTrace& each) { return !each.dispatches.empty(); });
  std::vector<size_t> order(totals.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {},
                    [&](size_t trace) { return std::pair(-totals[trace].busy(), trace); });
  std::vector<Row> rows;
  for (const size_t index : order) {
    const RankTrace& trace = job.ranks[index];
    Row& row = rows.emplace_back(Row{static_cast<double>(job.rank_of(index)), trace.host});
    add_phase_cells(totals[index] / steps, row);
    row.emplace_back(microseconds((totals[index].busy() - usual) / steps));
    std::optional<Traffic> traffic = trace.traffic;
    if (traffic) traffic = {std::round(traffic->sent / steps), std::round(traffic->remote / steps)};
    add_traffic_cells(traffic, row);
    const ExpertLoad sum = load_in_steps(trace);
    for (const double load : {sum.tokens, sum.rows, sum.missing}) {
      row.push_back(has_experts ? Cell(std::round(load / steps)) : Cell());
    }
  }
  table.set_rows(std::move(rows));
  return table;
}

Table step_table(const Job& job, const SymbolTable& symbols) {
  Table table{"steps", "Steps", Table::Layout::kSequence};
  table.columns = {{"step", "step", Unit::kCount}};
  add_phase_columns(job, Side::kNeither, table);
  add_traffic_columns(table);
  table.columns.insert(table.columns.end(), {{"busiest", "busiest rank", Unit::kCount},
                                             {"excess_us", "busier by", Unit::kMicroseconds},
                                             {"cause", "cause"}});
  std::vector<Row> rows;
  std::vector<double> lengths;
  for (size_t step = 0; step < job.steps(); ++step) {
    const std::vector<PhaseTimes> ranks =
        phases_by_rank(job, symbols, [step](const Steps& steps) { return steps[step]; });
    const PhaseTimes mean = mean_of(ranks);
    const BusiestRank busiest(ranks, job);
    Row& row = rows.emplace_back(Row{static_cast<double>(job.step_number(step))});
    add_phase_cells(mean, row);
    add_traffic_cells(
        job.step_traffic.empty() ? std::nullopt : std::optional(job.step_traffic[step]), row);
    row.emplace_back(static_cast<double>(job.rank_of(busiest.trace)));
    row.emplace_back(microseconds(busiest.delay));
    const bool matters = busiest.delay > kLeastShareOfRun * mean.total();
    row.push_back(matters ? cause_in_step(busiest, step, job, symbols) : Cell());
    lengths.push_back(mean.total());
  }
  table.set_rows(std::move(rows));
  table.weight = [lengths = std::move(lengths)](size_t row) { return lengths[row]; };
  return table;
}

}  // namespace xfer::impl::profile
