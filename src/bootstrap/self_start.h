#pragma once

// Start-up with no help from the caller. Settings, a file and the launcher's environment, in that
// order, say who this rank is and where to meet.

#include "bootstrap/job_file.h"
#include "bootstrap/rendezvous.h"

namespace xfer::impl {

/// Loads RANK_TABLE_FILE into `config` if that has no file.
Rendezvous meet_by_config(JobConfig& config);

}  // namespace xfer::impl
