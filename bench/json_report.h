#pragma once

#include <span>
#include <string>

#include "result.h"

namespace xfer::bench {

/// Why `path` cannot be written, or an empty string. What it holds is left alone.
std::string probe_output_file(const std::string& path);

/// docs/benchmark.md describes the format.
void write_json(const Options& options, const Circumstances& circumstances,
                std::span<const Series> all);

}  // namespace xfer::bench
