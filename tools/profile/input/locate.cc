#include "profile/input/locate.h"

#include <algorithm>
#include <charconv>
#include <string>

#include "core/error.h"
#include "profile/model/vendor_names.h"
#include "trace/trace_file.h"

namespace xfer::impl::profile {
namespace {

namespace fs = std::filesystem;

std::optional<fs::path> ascend_trace_in(const fs::path& folder) {
  for (const fs::path& place : {folder, folder / "ASCEND_PROFILER_OUTPUT"}) {
    for (const char* name : {"trace_view.json", "trace_view.json.gz"}) {
      std::error_code unreadable;
      if (fs::exists(place / name, unreadable)) return place / name;
    }
  }
  return std::nullopt;
}

std::vector<fs::path> entries_of(const fs::path& folder, std::error_code& error) {
  std::vector<fs::path> entries(fs::directory_iterator(folder, error), {});
  std::ranges::sort(entries);
  return entries;
}

/// The number that follows `prefix` and perhaps a dash or an underscore.
std::optional<int> number_after(std::string_view prefix, std::string_view name) {
  const size_t at = name.find(prefix);
  if (at == std::string_view::npos) return std::nullopt;
  name.remove_prefix(at + prefix.size());
  if (name.starts_with('-') || name.starts_with('_')) name.remove_prefix(1);
  int number = -1;
  std::from_chars(name.begin(), name.end(), number);
  return number < 0 ? std::nullopt : std::optional(number);
}

bool is_named_as_trace(const fs::path& file) {
  const std::string name = lower_case(file.filename().string());
  return !name.starts_with('.') && (name.ends_with(".json") || name.ends_with(".json.gz"));
}

/// A process's transfers and store calls, which may lie beside the traces of a job's ranks.
bool is_access_trace(const fs::path& file) {
  return file.filename().string().starts_with(TraceFile::kAccessPrefix) && !rank_by_name(file);
}

}  // namespace

std::vector<fs::path> find_traces(const fs::path& path) {
  std::error_code error;
  if (!fs::is_directory(path, error)) {
    if (error) fail(XFER_INVALID_ARGUMENT, "{}: {}", path.string(), error.message());
    return {path};
  }
  if (const auto trace = ascend_trace_in(path)) return {*trace};
  std::vector<fs::path> traces;
  for (const fs::path& entry : entries_of(path, error)) {
    if (const auto trace = ascend_trace_in(entry)) {
      traces.push_back(*trace);
    } else if (is_named_as_trace(entry) && fs::is_regular_file(entry) &&
               !entry.filename().string().starts_with("profiler_") &&
               !entry.filename().string().starts_with(kMergedPrefix)) {
      traces.push_back(entry);
    }
  }
  if (error) fail(XFER_INVALID_ARGUMENT, "{}: {}", path.string(), error.message());
  if (!std::ranges::all_of(traces, is_access_trace)) std::erase_if(traces, is_access_trace);
  if (traces.empty()) {
    fail(XFER_INVALID_ARGUMENT,
         "{}: it has no trace: no *.json, *.json.gz or ASCEND_PROFILER_OUTPUT/trace_view.json",
         path.string());
  }
  return traces;
}

fs::path find_trace(const fs::path& path) {
  std::vector<fs::path> traces = find_traces(path);
  if (traces.size() == 1) return traces[0];
  const size_t found = traces.size();
  std::erase_if(traces, [](const fs::path& each) { return !rank_by_name(each); });
  if (traces.empty()) {
    fail(XFER_INVALID_ARGUMENT, "{}: it has {} traces; name one of them", path.string(), found);
  }
  return std::ranges::min(traces, [](const fs::path& one, const fs::path& other) {
    const auto rank = rank_by_name(one);
    const auto other_rank = rank_by_name(other);
    return rank != other_rank ? rank < other_rank
                              : fs::last_write_time(one) > fs::last_write_time(other);
  });
}

std::optional<int> rank_by_name(const fs::path& trace) {
  if (!trace.filename().string().starts_with("trace_view.json")) {
    return number_after("rank", trace.filename().string());
  }
  std::error_code unreadable;
  const fs::path folder = fs::absolute(trace).parent_path().parent_path();
  for (const fs::path& entry : entries_of(folder, unreadable)) {
    if (const auto rank = number_after("profiler_info", entry.filename().string())) return rank;
  }
  return number_after("rank", folder.filename().string());
}

uint64_t size_of(const std::vector<fs::path>& files) {
  uint64_t total = 0;
  for (const fs::path& file : files) {
    std::error_code unknown;
    if (const uint64_t size = fs::file_size(file, unknown); !unknown) total += size;
  }
  return total;
}

}  // namespace xfer::impl::profile
