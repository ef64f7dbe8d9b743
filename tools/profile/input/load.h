#pragma once

#include <filesystem>

#include "profile/input/chrome_trace.h"

namespace xfer::impl::profile {

struct LoadOptions {
  ReadOptions rules;
  TraceOptions events;
  std::optional<int64_t> step;
};

/// Reads a trace and the tables beside it. An error's text starts with the path.
Profile load_profile(const std::filesystem::path& trace, const LoadOptions& options);

}  // namespace xfer::impl::profile
