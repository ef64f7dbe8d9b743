#pragma once

#include "profile/analysis/cause.h"
#include "profile/job/breakdown.h"

namespace xfer::impl::profile {

/// What `slow` spent more time on than `usual`, apart from communication. The costliest is first.
std::vector<Cause> explain_excess(const Usage& slow, const Usage& usual,
                                  const SymbolTable& symbols);

}  // namespace xfer::impl::profile
