#pragma once

// Finds the traces that a path on the command line stands for.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

namespace xfer::impl::profile {

/// How `xfer merge` names its result by default. A folder's file that is named so is passed over.
inline constexpr std::string_view kMergedPrefix = "merged.json";

/// The path itself if it is a file, the trace of an Ascend folder, or else the traces and Ascend
/// folders directly in it, in the order of their names. Throws if there are none.
std::vector<std::filesystem::path> find_traces(const std::filesystem::path& path);

/// As find_traces, for a command that needs one trace. Among xfer's traces, it picks the newest of
/// the lowest rank.
std::filesystem::path find_trace(const std::filesystem::path& path);

/// The rank of a trace that does not state it, from a profiler_info_3.json or from a file name such
/// as rank3.json.
std::optional<int> rank_by_name(const std::filesystem::path& trace);

uint64_t size_of(const std::vector<std::filesystem::path>& files);

}  // namespace xfer::impl::profile
