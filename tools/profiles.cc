#include "profiles.h"

#include <fcntl.h>
#include <fmt/chrono.h>
#include <malloc.h>
#include <unistd.h>

#include <future>

#include "core/error.h"
#include "core/os/file_descriptor.h"
#include "core/sizes.h"
#include "profile/analysis/analysis.h"
#include "profile/analysis/job_comparison.h"
#include "profile/input/load.h"
#include "profile/input/locate.h"
#include "profile/job/synchronization.h"
#include "profile/output/merged_trace.h"
#include "profile/output/outputs.h"
#include "profile/reports/inputs.h"

namespace xfer::tools {
namespace {

namespace fs = std::filesystem;
using namespace impl::profile;
using impl::fail;

/// Before the reading, which may take long.
void prepare(const Destination& destination, const std::vector<fs::path>& traces) {
  std::error_code error;
  for (const fs::path& trace : traces) {
    if (fs::equivalent(destination.json, trace, error)) {
      fail(XFER_INVALID_ARGUMENT, "writing {} would overwrite a trace", destination.json);
    }
  }
  for (const fs::path& folder :
       {fs::path(destination.folder), fs::path(destination.json).parent_path()}) {
    if (folder.empty()) continue;
    fs::create_directories(folder, error);
    if (error) {
      fail(XFER_SYSTEM_ERROR, "cannot make the folder {}: {}", folder.string(), error.message());
    }
  }
}

/// A path without its extension, under which no other run has written or will write.
std::string claim_name(const std::string& folder, std::string_view prefix) {
  const std::string name =
      fmt::format("{}_{:%Y%m%d%H%M%S}", prefix, fmt::localtime(std::time(nullptr)));
  for (int copy = 1;; ++copy) {
    const std::string stem =
        (fs::path(folder) / (copy > 1 ? fmt::format("{}_{}", name, copy) : name))
            .lexically_normal();
    const int fd = ::open((stem + ".html").c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (fd < 0 && errno == EEXIST) continue;
    const impl::FileDescriptor claimed(fd, fmt::format("writing in {}", folder));
    return stem;
  }
}

void print_warnings(const std::vector<std::string>& warnings) {
  constexpr size_t kMostPrinted = 20;
  for (const std::string& warning :
       std::span(warnings).first(std::min(warnings.size(), kMostPrinted))) {
    fmt::print(stderr, "xfer: warning: {}\n", printable(warning));
  }
  if (warnings.size() > kMostPrinted) {
    fmt::print(stderr, "xfer: warning: and {} more\n", warnings.size() - kMostPrinted);
  }
}

void publish(const Report& report, const std::string& summary, const Destination& destination,
             std::string_view prefix) {
  print_warnings(report.warnings);
  fmt::print("{}", summary);
  std::fflush(stdout);

  if (destination.folder.empty()) {
    if (!destination.json.empty()) write_json(report, destination.json);
    return;
  }
  const std::string stem = claim_name(destination.folder, prefix);
  const std::string json = destination.json.empty() ? stem + ".json" : destination.json;
  auto writing = std::async(std::launch::async, [&] { write_json(report, json); });
  write_page(report, stem + ".html");
  write_workbook(report, stem + ".xlsx");
  writing.get();
  fmt::print("\npage      {0}.html\nworkbook  {0}.xlsx\nJSON      {1}\n", printable(stem),
             printable(json));
}

Job read_job(const std::vector<fs::path>& traces, std::optional<StepRange> steps, bool force,
             SymbolTable& symbols, const std::string& flow_category = "") {
  // A timeline that a reading thread made is later replaced by this thread. With a fixed threshold,
  // glibc gives the old one back, and does not keep it in that thread's arena.
  ::mallopt(M_MMAP_THRESHOLD, 256 * impl::kKiB);
  Progress progress(size_of(traces));
  return load_job(traces, {{force, &progress}, {flow_category}}, steps, symbols);
}

/// Nothing unless both sides have the traces of several ranks.
std::optional<JobComparison> compare_ranks(const CompareRequest& request) {
  const std::vector<fs::path> base_traces = find_traces(request.base);
  const std::vector<fs::path> other_traces = find_traces(request.comparison);
  if (base_traces.size() < 2 || other_traces.size() < 2) return std::nullopt;
  prepare(request.destination, base_traces);
  prepare(request.destination, other_traces);
  SymbolTable symbols;
  const auto read = [&](const std::vector<fs::path>& traces, std::optional<int64_t> step) {
    const auto steps = step ? std::optional(StepRange{*step, *step}) : std::nullopt;
    return ComparedJob{read_job(traces, steps, request.force, symbols, request.flow_category),
                       steps};
  };
  ComparedJob base = read(base_traces, request.base_step);
  return compare_jobs(std::move(base), read(other_traces, request.comparison_step), symbols);
}

/// The report on all ranks, and then that on one of them.
Report joined(Report all, const Report& one) {
  all.title = one.title;
  all.inputs = one.inputs;
  all.tables.insert(all.tables.end(), one.tables.begin(), one.tables.end());
  for (const std::string& warning : one.warnings) add_warning(all, warning);
  return all;
}

std::pair<Profile, Profile> load_both(const std::vector<fs::path>& traces,
                                      const CompareRequest& request) {
  prepare(request.destination, traces);
  Progress progress(size_of(traces));
  const auto load = [&](size_t side, std::optional<int64_t> step) {
    try {
      return std::optional(
          load_profile(traces[side], {{request.force, &progress}, {request.flow_category}, step}));
    } catch (const Progress::Stopped&) {
      return std::optional<Profile>();
    } catch (...) {
      progress.stop();  // The error need not wait for the other side.
      throw;
    }
  };
  auto reading = std::async(std::launch::async, load, 1, request.comparison_step);
  std::optional<Profile> base = load(0, request.base_step);
  std::optional<Profile> comparison = reading.get();
  if (!base || !comparison) throw Progress::Stopped();
  return {std::move(*base), std::move(*comparison)};
}

}  // namespace

bool compare_profiles(const CompareRequest& request) {
  CompareOptions options = request.options;
  if (request.aliases) options.aliases = parse_aliases(*request.aliases);
  const std::optional<JobComparison> ranks = compare_ranks(request);
  const auto [base, other] =
      load_both(ranks ? std::vector<fs::path>{ranks->base_trace, ranks->comparison_trace}
                      : std::vector{find_trace(request.base), find_trace(request.comparison)},
                request);
  const Comparison comparison(base, other, options);
  const Report report = ranks ? joined(ranks->report, comparison.report()) : comparison.report();
  publish(report, summarize_comparison(report), request.destination,
          "performance_comparison_result");

  if (!request.most_slowdown) return true;
  const auto slowdown = ranks ? ranks->slowdown : comparison.slowdown();
  if (!slowdown) fail(XFER_INVALID_ARGUMENT, "--fail_above: the base has no time to compare with");
  if (base.is_cut_short || other.is_cut_short || (ranks && !ranks->is_whole)) {
    fail(XFER_INVALID_ARGUMENT,
         "--fail_above: a trace is missing or not whole, so its total time is unknown");
  }
  if (*slowdown <= *request.most_slowdown) return true;
  std::fflush(stdout);
  fmt::print(stderr, "xfer: the {} rose by {:.2f}%, and --fail_above allows {}%\n",
             ranks ? "mean step" : "total time", *slowdown, *request.most_slowdown);
  return false;
}

void analyze_job(const JobRequest& request, const Destination& destination) {
  const std::vector<fs::path> traces = find_traces(request.folder);
  prepare(destination, traces);
  SymbolTable symbols;
  const Report report =
      analyze(read_job(traces, request.steps, request.force, symbols), symbols, request.steps);
  publish(report, summarize_analysis(report), destination, "analysis");
}

void merge_job(const JobRequest& request, const std::vector<int>& ranks, const std::string& path) {
  const std::vector<fs::path> traces = find_traces(request.folder);
  prepare({.json = path}, traces);
  SymbolTable symbols;
  Job job = read_job(traces, request.steps, request.force, symbols);
  synchronize(job, symbols);
  if (request.steps) keep_steps(job, *request.steps);
  for (const int rank : ranks) {
    if (std::ranges::count(job.ranks, rank, &RankTrace::rank) == 0) {
      fail(XFER_INVALID_ARGUMENT, "--ranks: there is no trace of rank {}", rank);
    }
  }
  std::erase_if(job.ranks, [&](const RankTrace& trace) {
    return !ranks.empty() && std::ranges::count(ranks, trace.rank) == 0;
  });

  Report notes{.warnings = job.warnings};
  for (const RankTrace& trace : job.ranks) {
    for (const TraceSource& source : trace.sources) add_warnings_of(source, notes);
  }
  print_warnings(notes.warnings);
  const uint64_t events = write_merged_trace(job, request.steps.has_value(), {request.force}, path);
  fmt::print("{} has {} events. Open it in Perfetto.\n", printable(path), events);
}

}  // namespace xfer::tools
