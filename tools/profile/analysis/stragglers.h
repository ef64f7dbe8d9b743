#pragma once

// All ranks take equally long for a step. So a rank that was busy for longer than the others has
// made them wait, even if it was not the last at any one call, and a rank that came late because
// it had itself waited in another group has not.

#include "profile/analysis/cause.h"
#include "profile/job/breakdown.h"

namespace xfer::impl::profile {

/// The busiest rank of some time, the median rank and the least busy.
struct BusiestRank {
  BusiestRank(const std::vector<PhaseTimes>& ranks, const Job& job);

  size_t trace = 0;
  size_t usual = 0;
  size_t least = 0;
  double delay = 0;
};

/// The causes of the ranks that stand out, and those that strike a different rank each time.
std::vector<Cause> find_stragglers(const Job& job, const SymbolTable& symbols);

}  // namespace xfer::impl::profile
