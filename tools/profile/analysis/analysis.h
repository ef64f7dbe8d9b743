#pragma once

#include "profile/job/steps.h"
#include "profile/reports/report.h"

namespace xfer::impl::profile {

/// Reports what the job's time went to, and which ranks or links hold it up. Throws if the job made
/// no collective calls.
Report analyze(Job job, SymbolTable& symbols, std::optional<StepRange> steps = {});

}  // namespace xfer::impl::profile
