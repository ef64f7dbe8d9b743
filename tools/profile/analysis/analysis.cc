#include "profile/analysis/analysis.h"

#include "core/error.h"
#include "profile/analysis/bandwidth.h"
#include "profile/analysis/group_speeds.h"
#include "profile/analysis/links.h"
#include "profile/analysis/stragglers.h"
#include "profile/analysis/time_tables.h"
#include "profile/analysis/timeline_view.h"
#include "profile/analysis/verdict.h"
#include "profile/job/synchronization.h"
#include "profile/reports/inputs.h"

namespace xfer::impl::profile {
namespace {

void add_inputs(const Job& job, const SymbolTable& symbols, Report& report) {
  for (const std::string& warning : job.warnings) add_warning(report, warning);
  size_t failures = 0;
  bool mixes_groups = false;
  for (const RankTrace& trace : job.ranks) {
    for (const TraceSource& source : trace.sources) {
      add_input(report, fmt::format("rank {}", trace.rank.value_or(0)), source);
    }
    failures += trace.failed_calls;
    for (const Call& call : trace.calls) {
      if (symbols.kinds[call.kind].group == 0 && trace.has_subgroups) mixes_groups = true;
    }
  }
  if (failures > 0) add_warning(report, fmt::format("left out {} calls that failed", failures));
  if (mixes_groups) {
    add_warning(
        report,
        "the job has several groups, and these traces do not say which made a call, so calls may "
        "be mismatched, and waiting taken for transfer; with xfer, those of XFER_TRACE do");
  }
}

}  // namespace

Report analyze(Job job, SymbolTable& symbols, std::optional<StepRange> steps) {
  synchronize(job, symbols);
  if (steps) keep_steps(job, *steps);

  Report report{"xfer analyze"};
  BandwidthTable bandwidths;
  Arrivals arrivals(job.ranks.size());
  GroupSpeeds groups;
  for_each_collective_instance(job, symbols, [&](const CollectiveInstance& instance) {
    bandwidths.add(instance, symbols);
    arrivals.add(instance, symbols);
    groups.add(instance, symbols);
  });
  if (bandwidths.empty())
    fail(XFER_INVALID_ARGUMENT, "the traces have no collective that succeeded");

  add_inputs(job, symbols, report);
  add_communication(job, symbols);

  const std::vector<Link> links = links_of(job);
  std::vector<Cause> causes = find_stragglers(job, symbols);
  auto slow_link = find_slow_link(links, job, symbols);
  if (!slow_link) slow_link = groups.find_slow_group(job, symbols);
  if (slow_link) causes.push_back(std::move(*slow_link));
  add_verdict(join_alike(std::move(causes)), arrivals, job, symbols, report);

  report.tables.insert(report.tables.end(),
                       {breakdown_table(job, symbols), step_table(job, symbols),
                        arrivals.table(job), bandwidths.table(), link_table(links, job)});
  report.timeline = view_of(job, symbols);
  return report;
}

}  // namespace xfer::impl::profile
