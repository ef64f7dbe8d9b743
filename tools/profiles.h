#pragma once

#include <optional>
#include <string>
#include <vector>

#include "profile/job/steps.h"
#include "profile/reports/comparison.h"

namespace xfer::tools {

/// Where reports go. Neither is given if it is empty.
struct Destination {
  std::string folder;
  std::string json;
};

struct CompareRequest {
  std::string base;
  std::string comparison;
  std::optional<int64_t> base_step;
  std::optional<int64_t> comparison_step;
  std::string flow_category;
  std::optional<std::string> aliases;
  impl::profile::CompareOptions options;
  std::optional<double> most_slowdown;  ///< In percent.
  Destination destination{"."};
  bool force = false;
};

/// False if the slowdown is more than the request allows.
bool compare_profiles(const CompareRequest& request);

/// The part of a job's traces to read.
struct JobRequest {
  std::string folder;
  std::optional<impl::profile::StepRange> steps;
  bool force = false;
};

void analyze_job(const JobRequest& request, const Destination& destination);

/// `ranks` is empty for all.
void merge_job(const JobRequest& request, const std::vector<int>& ranks, const std::string& path);

}  // namespace xfer::tools
