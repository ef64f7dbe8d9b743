#pragma once

#include "profile/model/profile.h"

namespace xfer::impl::profile {

struct Step {
  int64_t number;
  Span on_host;
  Span on_device;  ///< A device runs behind its host.
};

/// Drops what began outside ProfilerStep#number, and the kernels that were launched outside it.
/// Throws if there is no such step.
Step keep_step(Profile& profile, int64_t number);

}  // namespace xfer::impl::profile
