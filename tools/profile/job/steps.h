#pragma once

#include "profile/job/job.h"

namespace xfer::impl::profile {

/// Keeps the steps that the profiler has marked on all ranks, if there are any. Drops the calls
/// before them, since calls without a number are matched by their order.
void keep_common_steps(Job& job);

/// For a job without such steps, finds them in its calls, or else makes the whole run one step.
void infer_steps(Job& job, const SymbolTable& symbols);

/// Drops the other steps and their calls. Throws if the job has none of these steps.
void keep_steps(Job& job, StepRange range);

}  // namespace xfer::impl::profile
