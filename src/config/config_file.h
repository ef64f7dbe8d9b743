#pragma once

#include <array>
#include <string_view>

#include "config/job_file.h"

namespace xfer::impl {

/// The keys of a benchmark case: xfer-bench's operation and some of its long flags.
inline constexpr std::array<std::string_view, 30> kCaseKeys = {
    "name",     "operation", "schema",    "buffers",    "format", "output_dtype",
    "compress", "rounding",  "rotation",  "vs",         "rounds", "pairs",
    "minbytes", "maxbytes",  "stepbytes", "stepfactor", "iters",  "warmup_iters",
    "op",       "datatype",  "root",      "check",      "input",  "shapes",
    "tokens",   "hidden",    "top_k",     "experts",    "skew",   "capacity"};

/// Reads xfer's own config format, which includes the format of Mooncake's samples.
JobFile read_config_file(const Node& root);

}  // namespace xfer::impl
