#pragma once

#include "profile/job/job.h"
#include "profile/reports/report.h"

namespace xfer::impl::profile {

/// Merges short activities, and neighbouring steps, as far as is needed to keep a page small.
TimelineView view_of(const Job& job, const SymbolTable& symbols);

}  // namespace xfer::impl::profile
