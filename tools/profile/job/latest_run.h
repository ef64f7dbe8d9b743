#pragma once

#include "profile/job/job.h"

namespace xfer::impl::profile {

/// Picks the traces of the latest run, and warns of whatever is left out or missing.
Job latest_run(std::vector<RankTrace> traces, std::optional<StepRange> steps,
               const SymbolTable& symbols);

}  // namespace xfer::impl::profile
