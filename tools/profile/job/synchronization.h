#pragma once

#include "profile/job/job.h"

namespace xfer::impl::profile {

/// Matches the ranks' calls, to find how long each waited and which are sync points. Puts ranks
/// that share no clock on that of the first, and gives all ranks the same steps, of which there is
/// at least one.
void synchronize(Job& job, const SymbolTable& symbols);

}  // namespace xfer::impl::profile
