#pragma once

#include "profile/model/profile.h"
#include "profile/model/unicode.h"
#include "profile/reports/report.h"

namespace xfer::impl::profile {

inline void add_warning(Report& report, std::string_view warning) {
  std::string text = valid_utf8(warning);
  if (std::ranges::count(report.warnings, text) == 0) report.warnings.push_back(std::move(text));
}

/// `trace` is a Profile or a TraceSource.
void add_warnings_of(const auto& trace, Report& report) {
  for (const std::string& warning : trace.warnings)
    add_warning(report, trace.path + ": " + warning);
}

/// Names the trace in the report, and passes its warnings on.
void add_input(Report& report, std::string role, const auto& trace) {
  std::string_view profiler = trace.has_device ? "PyTorch" : "PyTorch, without a device";
  if (trace.profiler == Profiler::kAscend) profiler = "Ascend";
  if (trace.profiler == Profiler::kXfer) profiler = "xfer";
  report.inputs.push_back({std::move(role), valid_utf8(trace.path), profiler});
  add_warnings_of(trace, report);
}

}  // namespace xfer::impl::profile
