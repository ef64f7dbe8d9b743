#pragma once

#include <filesystem>

#include "profile/input/load.h"
#include "profile/job/rank_trace.h"

namespace xfer::impl::profile {

enum class StepSource : uint8_t {
  kProfiler,  ///< ProfilerStep, or the optimizer's steps.
  kCalls,     ///< The period in which the calls repeat.
  kNone,      ///< The whole run is taken as one step.
};

/// Step numbers, of which the last is included.
struct StepRange {
  int64_t first;
  int64_t last;
};

/// The traces of one run, in the order of their ranks. Each has a rank.
struct Job {
  std::vector<RankTrace> ranks;
  std::vector<std::string> warnings;
  bool lacks_ranks = false;
  StepSource step_source = StepSource::kNone;
  /// What all ranks sent in each step. Empty if the traces do not tell.
  std::vector<Traffic> step_traffic;

  int rank_of(size_t trace) const { return ranks[trace].rank.value_or(0); }
  size_t steps() const { return ranks.front().steps.ends.size(); }
  int64_t step_number(size_t step) const {
    return ranks.front().steps.first_number + static_cast<int64_t>(step);
  }
  bool has_operators() const { return std::ranges::any_of(ranks, &RankTrace::has_operators); }
};

/// Reads the traces on several threads, and keeps those of the latest run. A rank's XFER_TRACE and
/// its PyTorch trace of the same time become one. A file that is no trace draws a warning, unless
/// none is a trace. Of a profiler's cycles, it keeps the latest that has any of `steps`.
Job load_job(const std::vector<std::filesystem::path>& traces, const LoadOptions& options,
             std::optional<StepRange> steps, SymbolTable& symbols);

}  // namespace xfer::impl::profile
