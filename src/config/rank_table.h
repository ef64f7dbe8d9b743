#pragma once

// Reads HCCL's rank tables: the unversioned form with group_list, and versions 1.0, 1.1, 1.2 and
// 2.0. Unknown keys are ignored, because the tools that write these tables add their own.

#include "config/job_file.h"

namespace xfer::impl {

bool is_rank_table(const Node& root);

JobFile read_rank_table(const Node& root);

}  // namespace xfer::impl
