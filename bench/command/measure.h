#pragma once

#include "command/job.h"
#include "command/options.h"
#include "reports/result.h"
#include "workloads/expert_workload.h"
#include "workloads/workload.h"

namespace xfer::bench {

/// Checks and times a workload, in rounds interleaved with the --vs peer if there is one. All ranks
/// call it, and get the same row. The timed calls alternate among `shapes`, and the row has the
/// size of the first.
Row measure(std::span<Workload> shapes, const Options& options, Job& job);

Row measure(ExpertWorkload& workload, const Options& options, Job& job);

}  // namespace xfer::bench
