#pragma once

#include "profile/job/job.h"

namespace xfer::impl::profile {

/// Writes the events of the ranks' traces as one Chrome trace on the job's clock, gzipped if the
/// path ends in ".gz". With `only_steps`, it leaves out the events outside each rank's steps.
/// Returns the number of events. The file appears only once it is whole.
uint64_t write_merged_trace(const Job& job, bool only_steps, const ReadOptions& rules,
                            const std::string& path);

}  // namespace xfer::impl::profile
