#pragma once

#include <filesystem>

#include "profile/input/steps.h"
#include "profile/text/text_stream.h"

namespace xfer::impl::profile {

/// Adds the kernels and memory figures of the CSV files in `folder`. Any file may be missing.
void read_ascend_tables(const std::filesystem::path& folder, const ReadOptions& rules,
                        const std::optional<Step>& step, Profile& profile);

}  // namespace xfer::impl::profile
