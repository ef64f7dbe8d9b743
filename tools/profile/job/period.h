#pragma once

#include "profile/job/job.h"

namespace xfer::impl::profile {

/// Calls that occur less often have no period.
inline constexpr size_t kLeastRepeats = 3;

/// Finds the shortest sequence of calls that each rank repeats, and when each repetition ends.
/// Whatever a rank does between repetitions, such as an evaluation, falls in the next.
std::vector<std::vector<Nanos>> find_period_ends(const Job& job, const SymbolTable& symbols);

}  // namespace xfer::impl::profile
