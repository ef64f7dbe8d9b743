#pragma once

#include "profile/analysis/arrivals.h"
#include "profile/analysis/cause.h"

namespace xfer::impl::profile {

/// Says how much of the run was lost and why: in sentences, in facts, and in the table of causes.
void add_verdict(const std::vector<Cause>& causes, const Arrivals& arrivals, const Job& job,
                 const SymbolTable& symbols, Report& report);

}  // namespace xfer::impl::profile
