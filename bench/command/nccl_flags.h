#pragma once

// The flags by which nccl-tests and hccl_test change how calls are made and timed.

#include "command/options.h"

namespace xfer::bench {

/// Adds their meaning to `options`, whose operation is set. Throws, with the reason, for a value
/// that xfer-bench cannot honour.
void check_nccl_flags(const Flags& flags, Options& options);

}  // namespace xfer::bench
