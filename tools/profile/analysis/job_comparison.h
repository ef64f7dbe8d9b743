#pragma once

#include "profile/job/steps.h"
#include "profile/reports/report.h"

namespace xfer::impl::profile {

/// Two runs of a job, rank by rank. All its times are means of a step.
struct JobComparison {
  /// The findings and the tables that go before those on one pair of traces.
  Report report;
  /// The traces of the rank that changed most.
  std::string base_trace;
  std::string comparison_trace;
  std::optional<double> slowdown;  ///< Of a step, in percent, unless the base has no time.
  bool is_whole = false;           ///< Every rank is in both runs, and no trace is cut short.
};

struct ComparedJob {
  Job job;
  std::optional<StepRange> steps;  ///< Those to keep.
};

/// Throws if the two have no rank in common.
JobComparison compare_jobs(ComparedJob base, ComparedJob comparison, SymbolTable& symbols);

}  // namespace xfer::impl::profile
