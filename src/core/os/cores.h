#pragma once

#include <sched.h>

#include <string>

namespace xfer::impl {

/// The cores on which this thread may run.
cpu_set_t allowed_cores();

/// How many of those this process can keep busy within its cgroups' CPU quotas. At least 1. `root`
/// is the parent of /proc and /sys.
int usable_cores(const std::string& root = "");

}  // namespace xfer::impl
